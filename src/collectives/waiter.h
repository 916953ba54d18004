#pragma once

#include <sched.h>

#include <functional>

#include "base/clock.h"
#include "collectives/thread_pool.h"
#include "transport/shm/node.h"

namespace shoal {

// Tells a wait when it is time for its costly checks.
class PatrolClock {
 public:
  bool is_due() {
    const auto now = Clock::now();
    if (now < next_) return false;
    next_ = now + patrol_interval;
    return true;
  }

 private:
  Clock::time_point next_ = Clock::now() + patrol_interval;
};

// How a group's threads wait for other ranks: spin, then yield, then sleep.
class Waiter {
 public:
  Waiter(shm::Node& node, std::function<void()> check_interrupt)
      : node_(node), check_interrupt_(std::move(check_interrupt)) {}

  // Polls for a short while, which is cheaper than a sleep and a wake-up if the peer is near.
  template <class Ready>
  [[nodiscard]] bool spin(const Ready& ready) const {
    if (ready()) return true;
    if (node_.is_crowded()) return false;
    // A thread of ours shares its CPU with the user's computation, and would get it back late if it
    // yielded. A user's thread yields soon, in case the peer is waiting for this very CPU.
    const bool may_yield = !ThreadPool::owns_this_thread();
    for (int spins = may_yield ? 100 : 1000; spins > 0; --spins) {
      relax();
      if (ready()) return true;
    }
    if (!may_yield) return false;
    for (const auto end = Clock::now() + yield_time; Clock::now() < end;) {
      sched_yield();
      if (ready()) return true;
    }
    return false;
  }

  // Lets the user end a wait. If they do, the group fails and their exception passes through.
  void check_interrupt() const;

  // Whether the calling thread is inside this group's interrupt check, as a signal handler is.
  [[nodiscard]] bool is_checking_interrupt() const;

 private:
  static constexpr std::chrono::microseconds yield_time{500};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  shm::Node& node_;
  std::function<void()> check_interrupt_;
};

}  // namespace shoal
