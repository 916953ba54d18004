#pragma once

#include <algorithm>
#include <chrono>

namespace shoal {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

// How often a sleeping wait looks for dead peers, its timeout and interrupts.
inline constexpr Milliseconds health_check_interval{50};

// Users spell "never" as the largest duration, which would overflow the clock.
inline Clock::time_point deadline_after(Milliseconds timeout,
                                        Clock::time_point start = Clock::now()) {
  return start + std::min<Milliseconds>(timeout, std::chrono::years(100));
}

// Tells a wait when it is time for its costly checks.
class HealthCheckTimer {
 public:
  bool is_due() {
    const auto now = Clock::now();
    if (now < next_) return false;
    next_ = now + health_check_interval;
    return true;
  }

 private:
  Clock::time_point next_ = Clock::now() + health_check_interval;
};

inline double seconds_in(Milliseconds duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace shoal
