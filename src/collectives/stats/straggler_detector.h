#pragma once

#include "collectives/stats/meter.h"
#include "transport/shm/node.h"

namespace shoal {

// Finds out who came last to a round of a node.
//
// A sleeper sees only that the round is complete, and not in which order. So a rank that has to
// wait for more than a spin stamps the time beside its post, and the last rank is the one with no
// stamp, or else with the latest. A rank that does not wait has nothing to do.
class StragglerDetector {
 public:
  struct Arrival {
    int local_rank;
    Clock::time_point time;
  };

  StragglerDetector(const shm::Node& node, Meter& meter) : node_(node), meter_(meter) {}

  // Returns the time.
  [[nodiscard]] Clock::time_point stamp(std::uint64_t round) const;

  // These two are for after `round`, and before this rank posts again.

  // Of the ranks with a stamp, which this one must have.
  [[nodiscard]] Arrival last_stamped(std::uint64_t round) const;
  // For a group of one node: charges this rank's wait, which has just ended, to the last rank.
  void charge(std::uint64_t round, Clock::time_point since) const;

 private:
  [[nodiscard]] shm::Stamp& stamp_of(int rank, std::uint64_t round) const {
    return node_.segment().member(rank).stamps[round & 1];
  }
  [[nodiscard]] bool has_stamped(int rank, std::uint64_t round) const {
    return stamp_of(rank, round).round.load(std::memory_order_acquire) == round;
  }

  const shm::Node& node_;
  Meter& meter_;
};

}  // namespace shoal
