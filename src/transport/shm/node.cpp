#include "transport/shm/node.h"

#include <fmt/format.h>

namespace shoal::shm {

Node::Node(Membership membership, int rank, std::string group_name, std::vector<int> outer_ranks)
    : segment_(std::move(membership.segment)),
      peers_(std::move(membership.peers)),
      rank_(rank),
      crowded_(segment_.common().crowded),
      group_name_(std::move(group_name)),
      outer_ranks_(std::move(outer_ranks)) {}

int Node::outer_rank(int rank) const {
  return outer_ranks_.empty() ? rank : outer_ranks_[rank];
}

std::string Node::name_of(int rank) const {
  if (outer_rank(rank) == rank) return fmt::format("rank {}", rank);
  return fmt::format("rank {} (global rank {})", rank, outer_rank(rank));
}

// In this order: a rank that leaves and then exits has set its flag by the time it is seen dead.
bool Node::has_died(int rank) const {
  return !peers_[rank]->is_alive() && !has_left(rank);
}

std::optional<Error> Node::find_death() const {
  for (int rank = 0; rank < size(); ++rank) {
    if (!has_died(rank)) continue;
    return Error(ErrorKind::peer_lost,
                 fmt::format("{} of group \"{}\" died (process {})", name_of(rank), group_name_,
                             segment_.member(rank).pid));
  }
  return std::nullopt;
}

Error Node::failure() const {
  const int reporter = segment_.common().reporter.load(std::memory_order_acquire) - 1;
  const Member& member = segment_.member(reporter);
  return {member.failure_kind, member.failure.get()};
}

// Each rank writes its own note and then competes to publish it, so a reporter that is killed
// halfway holds nobody up.
void Node::report(const Error& error) {
  const std::lock_guard lock(report_mutex_);
  if (has_failed()) return;
  Member& me = segment_.member(rank_);
  me.failure_kind = error.kind();
  me.failure.set(error.message());
  int nobody = 0;
  segment_.common().reporter.compare_exchange_strong(nobody, rank_ + 1);
  wake_everyone();
}

void Node::raise(const Error& error) {
  report(error);
  throw failure();
}

void Node::leave() {
  segment_.member(rank_).has_left.store(true, std::memory_order_release);
  wake_everyone();
}

void Node::wake_everyone() const {
  segment_.common().round_bell.ring();
  for (int rank = 0; rank < size(); ++rank) segment_.member(rank).mail_bell.ring();
}

}  // namespace shoal::shm
