// A Communicator's life cycle, jobs and messages. The collectives are in communicator_calls.cpp.

#include "shoal/communicator.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "collectives/group.h"
#include "collectives/split.h"

namespace shoal {
namespace {

int checked(const RankMap& rank_map, int rank) {
  if (rank < 0 || rank >= rank_map.size()) {
    fail(ErrorKind::invalid_argument, "there is no rank {} in a group of {}", rank,
         rank_map.size());
  }
  return rank;
}

Output unwritten(Input data) {
  return {const_cast<std::byte*>(data.data), data.count, data.type};
}

}  // namespace

Communicator::Communicator(Store& store, int rank, int size, GroupOptions options)
    : Communicator(Group::form(store, rank, size, std::move(options)), true) {}

Communicator::Communicator(std::shared_ptr<Group> group, bool owner)
    : group_(std::move(group)), owner_(owner) {}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(group_, taken.group_);
  std::swap(owner_, taken.owner_);
  return *this;
}

Communicator::~Communicator() {
  if (!group_ || !owner_) return;
  group_->close(default_grace);
  // A forked child has the group's locks and thread handles but not its threads, so it keeps the
  // group from being destroyed.
  if (group_->is_inherited()) per_process<std::vector<std::shared_ptr<Group>>>().push_back(group_);
}

int Communicator::rank() const {
  return group_->rank_map.rank();
}

int Communicator::size() const {
  return group_->rank_map.size();
}

int Communicator::nodes() const {
  return group_->rank_map.nodes();
}

int Communicator::node_of(int rank) const {
  return group_->rank_map.node_of(checked(group_->rank_map, rank));
}

std::string Communicator::transport_to(int rank) const {
  if (group_->is_inherited()) fail_in_forked_child();
  if (group_->rank_map.is_local(checked(group_->rank_map, rank))) return "shm";
  return group_->network->transport_to(rank);
}

void Communicator::send(Input data, int destination, int tag) {
  Work(group_->start_message(true, unwritten(data), destination, tag, false)).wait();
}

int Communicator::recv(Output data, int source, int tag) {
  const Work work(group_->start_message(false, data, source, tag, false));
  work.wait();
  return work.source();
}

Work Communicator::isend(Input data, int destination, int tag) {
  return Work(group_->start_message(true, unwritten(data), destination, tag, true));
}

Work Communicator::irecv(Output data, int source, int tag) {
  return Work(group_->start_message(false, data, source, tag, true));
}

Work Communicator::submit(Job job, JobOptions options) {
  return group_->submit(std::move(job), std::move(options));
}

void Communicator::run(const Job& job, const JobOptions& options) {
  group_->in_turn(options, [&] { job(*this); });
}

std::optional<Communicator> Communicator::split(int color, int key, const std::string& name) {
  std::optional<Communicator> child;
  group_->in_turn({std::nullopt, "split"}, [&] {
    std::vector<int> choices(2 * static_cast<std::size_t>(size()));
    all_gather(std::array{color, key}, choices);
    const auto choice = [&](int rank) { return std::span(choices).subspan(2L * rank, 2); };

    GroupOptions options = group_->options();
    options.name += "/" + (name.empty() ? std::format("{}.{}", calls(), color) : name);
    options.parent = this;
    std::vector<int>& members = options.ranks_in_parent;
    for (int rank = 0; rank < size(); ++rank) {
      if (choice(rank)[0] == color) members.push_back(rank);
    }
    std::ranges::stable_sort(members, {}, [&](int rank) { return choice(rank)[1]; });

    if (color < 0) members.clear();
    SplitBootstrap bootstrap(*this, members);
    if (color >= 0) {
      const auto new_rank = static_cast<int>(std::ranges::find(members, rank()) - members.begin());
      child = Communicator(Group::derive(bootstrap, new_rank, options), true);
    }
    bootstrap.finish();
  });
  return child;
}

void Communicator::set_timeout(std::chrono::milliseconds timeout) {
  group_->timeout = timeout;
}

std::uint64_t Communicator::calls() const {
  return group_->rounds.calls();
}

std::optional<Error> Communicator::failure() const {
  if (!group_->node.has_failed()) return std::nullopt;
  return group_->node.failure();
}

void Communicator::abort(const std::string& reason) {
  group_->abort(reason);
}

void Communicator::close(std::chrono::milliseconds grace) {
  if (const auto interrupt = group_->close(grace)) std::rethrow_exception(interrupt);
}

void Communicator::close_all(std::chrono::milliseconds grace) {
  Group::close_all(grace);
}

}  // namespace shoal
