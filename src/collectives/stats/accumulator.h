#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "collectives/stats/counters.h"

namespace shoal {

// A group's figures since their last reset, with those of the groups that count as parts of it. It
// may outlive the group. Any thread may use it.
//
// Counters only grow, and a reset notes where they stand, so a call never meets a lock of this
// class. A part must be younger than its whole, whose lock is taken first.
class Accumulator {
 public:
  struct Reading {
    Counters counters;
    std::uint64_t connections = 0;  // Not a counter: a reset leaves it.
    Clock::duration period{};
  };

  // `source` reads the group's own counters.
  Accumulator(int ranks, std::function<Reading()> source);

  // `ranks` are the numbers that the part's ranks have here.
  void include(std::shared_ptr<Accumulator> part, std::vector<int> ranks);

  [[nodiscard]] Reading read();
  void reset();

  // Takes the last reading of `source`, which is about to go.
  void close();

 private:
  struct Part {
    std::shared_ptr<Accumulator> accumulator;
    std::vector<int> ranks;
  };

  // These need the lock.
  Reading read_all();
  void settle_closed_parts();

  std::mutex mutex_;
  std::function<Reading()> source_;
  std::vector<Part> parts_;
  Counters settled_;  // Of the groups that are gone.
  Counters at_reset_;
  Clock::time_point reset_time_ = Clock::now();
};

}  // namespace shoal
