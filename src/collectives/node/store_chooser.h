#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <utility>

#include "base/clock.h"

namespace shoal {

// Chooses how a rank stages data that flows one way only. Ordinary stores must first take each
// cache line back from its last reader. Between cores that share a cache that is cheap; between
// others, streaming through memory is twice as fast. A guest system cannot tell which it has, and
// the answer changes when the host moves it, so both are tried now and then, for each size.
class StoreChooser {
 public:
  bool should_stream(std::size_t bytes) {
    current_ = &records_[std::bit_width(bytes)];
    const unsigned phase = current_->calls++ % period;
    const bool best = current_->cost[1] < current_->cost[0];
    if (phase == 0) current_->on_trial = !best;
    streaming_ = phase < 2 ? current_->on_trial : best;
    // The first call after a change finds the caches as the other way left them.
    is_typical_ = std::exchange(current_->last, streaming_) == streaming_;
    return streaming_;
  }

  // How long the call that was just chosen for took.
  void record(Clock::duration time, std::size_t bytes) {
    if (!is_typical_) return;
    float& cost = current_->cost[streaming_ ? 1 : 0];
    const float measured = static_cast<float>(time.count()) / static_cast<float>(bytes);
    // One call that was preempted should not decide, so costs rise slowly.
    cost = cost == 0 ? measured : std::min(measured, cost * 1.25F);
  }

 private:
  static constexpr unsigned period = 32;

  struct Record {
    std::array<float, 2> cost{};  // Per byte, cached and streamed. An untried way looks free.
    unsigned calls = 0;
    bool on_trial = false;
    bool last = false;
  };

  std::array<Record, 65> records_{};
  Record* current_ = nullptr;
  bool streaming_ = false;
  bool is_typical_ = false;
};

}  // namespace shoal
