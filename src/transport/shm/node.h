#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/rank_map.h"
#include "transport/shm/peer.h"
#include "transport/shm/segment.h"

namespace shoal::shm {

// What a rank holds once its group has formed.
struct Membership {
  Segment segment;
  std::vector<std::shared_ptr<Peer>> peers;  // By rank.
};

// One rank's view of the ranks that it shares memory with: who is still there, and whether the
// group has failed. Ranks here are local ranks. Any thread may use it.
class Node {
 public:
  Node(Membership membership, RankMap rank_map);

  [[nodiscard]] const RankMap& rank_map() const { return rank_map_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(peers_.size()); }
  [[nodiscard]] const Segment& segment() const { return segment_; }
  [[nodiscard]] const std::shared_ptr<Peer>& peer(int rank) const { return peers_[rank]; }
  [[nodiscard]] bool is_crowded() const { return crowded_; }
  [[nodiscard]] EventCount& message_event() const { return segment_.member(rank_).message_event; }

  [[nodiscard]] const std::string& group_name() const { return rank_map_.group_name(); }
  [[nodiscard]] std::string name_of(int rank) const {
    return rank_map_.name_of(rank_map_.members(rank_map_.node())[rank]);
  }

  // Tells a stopped process from one that is waiting.
  void send_heartbeat() {
    segment_.member(rank_).heartbeat.store(Clock::now(), std::memory_order_relaxed);
  }
  [[nodiscard]] Clock::time_point heartbeat(int rank) const {
    return segment_.member(rank).heartbeat.load(std::memory_order_relaxed);
  }

  [[nodiscard]] bool has_left(int rank) const {
    return segment_.member(rank).has_left.load(std::memory_order_acquire);
  }
  // Its process ended while it was in the group. Costs a system call.
  [[nodiscard]] bool has_died(int rank) const;
  // The error for the first rank that has died, if any has.
  [[nodiscard]] std::optional<Error> find_death() const;

  [[nodiscard]] bool has_failed() const {
    return segment_.common().reporter.load(std::memory_order_acquire) != 0;
  }
  // The first failure that any rank reported. Only if has_failed().
  [[nodiscard]] Error failure() const;
  void throw_if_failed() const {
    if (has_failed()) throw failure();
  }

  // Fails the group for all ranks and wakes them, unless it has failed already.
  void report(const Error& error);
  // The same, for this rank giving up.
  void abort(std::string_view reason);
  // The same, for a message that makes no sense. `sender` is a rank of the group.
  void report_damage(int sender);
  // Reports `error`, and throws the group's failure, which may be an earlier one.
  [[noreturn]] void raise(const Error& error);

  void leave();

 private:
  void wake_everyone() const;

  Segment segment_;
  std::vector<std::shared_ptr<Peer>> peers_;
  RankMap rank_map_;
  int rank_;
  bool crowded_;
  std::mutex report_mutex_;
};

}  // namespace shoal::shm
