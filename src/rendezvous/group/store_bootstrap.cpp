#include "rendezvous/group/store_bootstrap.h"

#include <format>
#include <thread>

#include "base/fail.h"
#include "base/join.h"

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr const char* error_key = "error";

// Sleeps longer each time.
class Naps {
 public:
  void take() {
    std::this_thread::sleep_for(length_);
    length_ = std::min<Clock::duration>(length_ * 3 / 2, 16ms);
  }

 private:
  Clock::duration length_ = 200us;
};

}  // namespace

StoreBootstrap::StoreBootstrap(const shm::Rendezvous& rendezvous, Store& store,
                               std::string discovery)
    : rendezvous_(rendezvous),
      whole_store_(store),
      discovery_(std::move(discovery)),
      store_(store, discovery_ + "-") {}

std::vector<std::string> StoreBootstrap::share(const std::string& mine) {
  ++turn_;
  if (rendezvous_.rank == 0) {
    std::vector<std::string> all = collect(mine);
    if (turn_ == 1) shm::close_discovery(whole_store_);
    store_.set(std::format("{}", turn_), pack(all));
    return all;
  }
  store_.set(std::format("{}-{}", turn_, rendezvous_.rank), mine);
  std::vector<std::string> all = unpack(await_list());
  if (std::ssize(all) != rendezvous_.size) {
    fail(ErrorKind::mismatch, "rank {} expects {} ranks in group \"{}\", and rank 0 expects {}",
         rendezvous_.rank, rendezvous_.size, rendezvous_.group_name, all.size());
  }
  return all;
}

std::vector<std::string> StoreBootstrap::collect(const std::string& mine) {
  const auto value_of = [&](int rank) { return store_.find(std::format("{}-{}", turn_, rank)); };
  const auto deadline = deadline_after(rendezvous_.timeout);
  std::vector<std::string> all{mine};
  for (Naps naps; std::ssize(all) < rendezvous_.size;) {
    if (auto value = value_of(static_cast<int>(all.size()))) {
      all.push_back(std::move(*value));
      continue;
    }
    check_health();
    naps.take();
    if (Clock::now() < deadline) continue;
    std::vector<std::string> missing;
    for (auto rank = static_cast<int>(all.size()); rank < rendezvous_.size; ++rank) {
      if (!value_of(rank)) missing.push_back(std::format("rank {}", rank));
    }
    if (missing.empty()) continue;
    fail(ErrorKind::timeout, "{} did not join group \"{}\" within {:g} s", join(missing, ", "),
         rendezvous_.group_name, seconds_in(rendezvous_.timeout));
  }
  return all;
}

std::string StoreBootstrap::await_list() {
  // Rank 0 knows who is missing, so its timeout should come first.
  const auto deadline = deadline_after(rendezvous_.timeout) + 1s;
  for (Naps naps; Clock::now() < deadline; naps.take()) {
    if (auto list = store_.find(std::format("{}", turn_))) return *list;
    if (turn_ == 1 && shm::is_superseded(whole_store_, discovery_)) throw Stale();
    check_health();
  }
  fail(ErrorKind::timeout, "rank 0 did not join group \"{}\" within {:g} s", rendezvous_.group_name,
       seconds_in(rendezvous_.timeout));
}

Store& StoreBootstrap::store_for_node(int leader) {
  return node_store_.emplace(store_, std::format("node-{}-", leader));
}

void StoreBootstrap::check_for_errors() {
  if (const auto packed = store_.find(error_key)) {
    const auto fields = unpack(*packed, 2);
    throw Error(unpack_error_kind(fields[0]), fields[1]);
  }
}

void StoreBootstrap::check_health() {
  check_for_errors();
  rendezvous_.check_health(false);
}

void StoreBootstrap::await_departures(Milliseconds timeout) {
  const auto deadline = deadline_after(timeout);
  Naps naps;
  for (int rank = 1; rank < rendezvous_.size && Clock::now() < deadline;) {
    store_.find(std::format("done-{}", rank)) ? (void)++rank : naps.take();
  }
}

// A rank that dies now is found by the group's first call.
void StoreBootstrap::finish() {
  rendezvous_.rank == 0 ? await_departures(2s)
                        : store_.set(std::format("done-{}", rendezvous_.rank), "");
}

void StoreBootstrap::abandon(const Error& error) {
  if (rendezvous_.rank == 0) shm::close_discovery(whole_store_);
  // A discovery whose rank 0 is gone stays open, and its error would reach the next group.
  const bool is_known = rendezvous_.rank == 0 || turn_ > 1;
  if (is_known && !store_.find(error_key)) {
    store_.set(error_key, pack({std::to_string(static_cast<int>(error.kind())), error.message()}));
  }
  finish();
}

}  // namespace shoal
