#include "transport/shm/node.h"

#include <format>

namespace shoal::shm {

Node::Node(Membership membership, RankMap rank_map)
    : segment_(std::move(membership.segment)),
      peers_(std::move(membership.peers)),
      rank_map_(std::move(rank_map)),
      rank_(rank_map_.local_rank(rank_map_.rank())),
      crowded_(segment_.common().crowded) {}

// In this order: a rank that leaves and then exits has set its flag by the time it is seen dead.
bool Node::has_died(int rank) const {
  return !peers_[rank]->is_alive() && !has_left(rank);
}

std::optional<Error> Node::find_death() const {
  for (int rank = 0; rank < size(); ++rank) {
    if (!has_died(rank)) continue;
    return Error(ErrorKind::peer_lost,
                 std::format("{} of group \"{}\" died (process {})", name_of(rank), group_name(),
                             segment_.member(rank).pid),
                 rank_map_.members(rank_map_.node())[rank]);
  }
  return std::nullopt;
}

// The fence pairs with that of a peer that checks, after reading this rank's buffers, whether this
// rank may have given up and reused them. The report that it must see may be a third rank's.
Error Node::failure() const {
  const int reporter = segment_.common().reporter.load(std::memory_order_acquire) - 1;
  std::atomic_thread_fence(std::memory_order_release);
  const Member& member = segment_.member(reporter);
  return {member.failure_kind, member.failure.get(), member.dead_rank};
}

void Node::abort(std::string_view reason) {
  report({ErrorKind::aborted,
          std::format("{} aborted group \"{}\": {}", name_of(rank_), group_name(), reason)});
}

// Each rank writes its own report and then competes to publish it, so a reporter that is killed
// halfway holds nobody up.
void Node::report(const Error& error) {
  const std::lock_guard lock(report_mutex_);
  if (has_failed()) return std::atomic_thread_fence(std::memory_order_release);  // As above.
  Member& me = segment_.member(rank_);
  me.failure_kind = error.kind();
  me.dead_rank = error.dead_rank();
  me.failure.set(error.message());
  int nobody = 0;
  segment_.common().reporter.compare_exchange_strong(nobody, rank_ + 1);
  wake_everyone();
}

void Node::report_damage(int sender) {
  report({ErrorKind::system, std::format("{} of group \"{}\" got a damaged message from {}",
                                         name_of(rank_), group_name(), rank_map_.name_of(sender))});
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
  segment_.common().round_event.notify_all();
  for (int rank = 0; rank < size(); ++rank) segment_.member(rank).message_event.notify_all();
}

}  // namespace shoal::shm
