#include "collectives/node/rounds.h"

#include <bit>
#include <format>
#include <set>

namespace shoal {
namespace {

using Words = std::array<std::uint64_t, std::tuple_size_v<decltype(shm::Post::words)>>;

// The words are atomic only so that a timeout's report may read those of a running peer.
void write(shm::Post& post, const Signature& signature) {
  const auto words = std::bit_cast<Words>(signature);
  for (std::size_t i = 0; i < words.size(); ++i) {
    post.words[i].store(words[i], std::memory_order_relaxed);
  }
}

Signature read(const shm::Post& post) {
  Words words;
  for (std::size_t i = 0; i < words.size(); ++i) {
    words[i] = post.words[i].load(std::memory_order_relaxed);
  }
  return std::bit_cast<Signature>(words);
}

Signature last_signature_of(const shm::Node& node, int rank) {
  const auto& posts = node.segment().member(rank).posts;
  return std::max(read(posts[0]), read(posts[1]),
                  [](const auto& a, const auto& b) { return a.number < b.number; });
}

}  // namespace

std::string describe_last_call(const shm::Node& node) {
  const Signature last = last_signature_of(node, node.rank());
  return std::format("{}, call {}", describe(last), last.number);
}

LastCall last_call_of(const shm::Node& node, int rank) {
  const Signature last = last_signature_of(node, rank);
  if (last.number == 0) return {0, "it has made no collective call"};
  return {last.number,
          std::format("the last call it reached is call {}, {}", last.number, describe(last))};
}

Rounds::Rounds(shm::Node& node, Network* network, const Waiter& waiter, Meter& meter)
    : node_(node), network_(network), waiter_(waiter), meter_(meter), signatures_(node.size()) {}

void Rounds::begin(const Call& call) {
  Signature& mine = signatures_[node_.rank()] = sign(call, node_.rank_map().rank(), label_);
  mine.number = calls() + 1;
  calls_.store(mine.number, std::memory_order_relaxed);
}

void Rounds::exchange_signatures(Supply supply, std::size_t longest, double factor,
                                 const std::byte* expected) {
  const int me = node_.rank();
  Signature& mine = signatures_[me];
  mine.supply = supply;
  mine.longest = longest;
  mine.factor = factor;
  ++round_;
  write(post_of(me), mine);
  post_and_wait(expected);
  for (int rank = 0; rank < node_.size(); ++rank) {
    if (rank != me) signatures_[rank] = read(post_of(rank));
  }
}

std::span<const Signature> Rounds::agree(const Call& call, Supply supply, std::size_t longest,
                                         const std::byte* expected) {
  if (network_ == nullptr) begin(call);
  exchange_signatures(supply, longest, call.reduction.factor, expected);
  if (network_ == nullptr && !all_agree(signatures_)) explain_mismatch(call);
  return signatures_;
}

std::span<const Signature> Rounds::open(const Call& call, Supply supply, std::size_t longest,
                                        double factor) {
  previous_ = signatures_[node_.rank()];
  begin(call);
  opened_at_ = stragglers_.stamp(round_ + 1);
  exchange_signatures(supply, longest, factor, nullptr);
  return signatures_;
}

void Rounds::next() {
  ++round_;
  post_and_wait(nullptr);
}

void Rounds::post_and_wait(const std::byte* expected) {
  post_of(node_.rank()).round.store(round_, std::memory_order_release);
  int arrived = 0;
  const auto ready = [&] {
    // The line then crosses between the cores beside the post, instead of after it.
    if (expected != nullptr) __builtin_prefetch(expected);
    while (arrived < node_.size() && (arrived == node_.rank() || has_arrived(arrived))) ++arrived;
    if (arrived == node_.size()) return true;
    // The ranks that we wait for may be waiting, through other nodes, for our transfers.
    if (has_transfers()) network_->progress();
    return false;
  };
  // Sleepers are woken by ranks that find the round complete without having slept. There is always
  // one: of the last ranks to post, at least one sees all posts, by the fence in sleep_unless().
  shm::EventCount& event = node_.segment().common().round_event;
  if (waiter_.spin_briefly(ready, has_transfers())) return event.notify_all();
  // Across nodes the last rank may itself have waited for another node, so the handshake decides.
  const auto since = network_ == nullptr ? std::optional(stragglers_.stamp(round_)) : std::nullopt;
  if (waiter_.yield_until(ready) || !sleep_until(ready)) event.notify_all();
  if (since) stragglers_.charge(round_, *since);
}

// Returns whether it slept.
template <class Ready>
bool Rounds::sleep_until(const Ready& ready) {
  shm::EventCount& event = node_.segment().common().round_event;
  const auto ready_or_failed = [&] { return ready() || node_.has_failed(); };
  const auto deadline = deadline_after(timeout_);
  HealthCheckTimer clock;
  DeadlockWatch watch = waiter_.watch();
  for (bool slept = false;;) {
    slept |= !waiter_.sleep_unless(event, ready_or_failed, has_transfers());
    if (ready()) return slept;
    const bool is_check_due = clock.is_due();
    if (is_check_due) watch.check();
    // A peer may finish the round and then die or fail, which does not spoil the round.
    if (const auto trouble = find_trouble(is_check_due, deadline); trouble && !ready()) {
      node_.raise(*trouble);
    }
  }
}

std::string Rounds::describe_this_call() const {
  return std::format("call {} of group \"{}\", {}", calls(), node_.group_name(),
                     describe(signatures_[node_.rank()]));
}

// A stopped rank on another node cannot tell how far it came.
std::string Rounds::describe_timeout() const {
  const std::string known =
      previous_.number == 0
          ? ""
          : std::format(" All ranks reached call {}, {}.", previous_.number, describe(previous_));
  return std::format("timed out in {}. The timeout is {:g} s.{} Missing:", describe_this_call(),
                     seconds_in(timeout_), known);
}

std::optional<Error> Rounds::find_trouble(bool is_check_due, Clock::time_point deadline) const {
  if (node_.has_failed()) return node_.failure();
  if (auto death = is_check_due ? node_.find_death() : std::nullopt) return death;

  const bool late = Clock::now() > deadline;
  std::vector<int> missing;
  std::string stalled;
  for (int rank = 0; rank < node_.size(); ++rank) {
    const bool left = node_.has_left(rank);
    if (has_arrived(rank)) continue;
    if (left) {
      // It may have left because another died.
      if (auto death = node_.find_death()) return death;
      return Error(ErrorKind::peer_lost,
                   std::format("{} exited or left before {}; {}", node_.name_of(rank),
                               describe_this_call(), last_call_of(node_, rank).text));
    }
    if (!late) continue;
    missing.push_back(node_.rank_map().members(node_.rank_map().node())[rank]);
    stalled += std::format("\n  {}: {}", node_.name_of(rank), last_call_of(node_, rank).text);
  }
  if (missing.empty()) return std::nullopt;
  // Those ranks may themselves be waiting for another node.
  if (network_ != nullptr) network_->time_out(calls(), describe_timeout(), missing);
  return Error(ErrorKind::timeout, describe_timeout() + stalled);
}

void Rounds::await(int batch) const {
  auto status = network_->poll(batch);
  if (status == Network::Status::done) return;
  const auto stirs = [&] {
    status = network_->poll(batch);
    return status != Network::Status::waiting || node_.has_failed();
  };
  const auto deadline = deadline_after(timeout_);
  DeadlockWatch watch = waiter_.watch();
  for (HealthCheckTimer clock;;) {
    if (!waiter_.spin(stirs, true)) waiter_.sleep_unless(node_.message_event(), stirs, true);
    if (status == Network::Status::done) return;
    node_.throw_if_failed();
    if (!clock.is_due()) continue;
    watch.check();
    if (auto absence = network_->find_absence(batch, calls(), describe_this_call())) {
      node_.raise(*absence);
    }
    if (Clock::now() > deadline && network_->poll(batch) != Network::Status::done) {
      network_->time_out(calls(), describe_timeout(), network_->peers_in(batch));
    }
  }
}

// Every rank has seen the same signatures, so all come here, and can spend a round on details.
void Rounds::explain_mismatch(const Call& call) {
  node_.segment().member(node_.rank()).call.set(describe(call, label_));
  next();
  std::vector<std::string> texts;
  for (int rank = 0; rank < node_.size(); ++rank) {
    texts.push_back(node_.segment().member(rank).call.get());
  }
  raise_mismatch(texts);
}

void Rounds::raise_mismatch(std::span<const std::string> texts) const {
  constexpr std::size_t most_lines = 4;
  constexpr std::size_t longest_line = 200;
  // Where the counts are at fault, ranks that look alike may be the ones that disagree.
  const bool show_all = texts.size() <= most_lines;
  std::string lines;
  std::set<std::string> shown;
  for (int rank = 0; rank < std::ssize(texts) && shown.size() < most_lines; ++rank) {
    if (shown.insert(texts[rank]).second || show_all) {
      lines +=
          std::format("  {}: {:.{}}\n", node_.rank_map().name_of(rank), texts[rank], longest_line);
    }
  }
  node_.raise({ErrorKind::mismatch,
               std::format("ranks disagree on call {} of group \"{}\"\n{}"
                           "Every rank must make the same collective calls in the same order.",
                           calls(), node_.group_name(), lines)});
}

}  // namespace shoal
