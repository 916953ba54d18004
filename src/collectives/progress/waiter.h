#pragma once

#include <functional>

#include "base/clock.h"
#include "base/relax.h"
#include "collectives/progress/deadlock.h"
#include "collectives/progress/thread_pool.h"
#include "transport/network.h"

namespace shoal {

// How a group's threads wait for other ranks: spin, then yield, then sleep.
class Waiter {
 public:
  // The hooks are those of GroupOptions.
  Waiter(Group& group, shm::Node& node, Network* network, std::function<void()> check_interrupt,
         std::function<void()> on_deadlock);

  // Each wait that may sleep has one, and asks it at every health check.
  [[nodiscard]] DeadlockWatch watch() const { return DeadlockWatch(group_); }

  // Polls for a short while, which is cheaper than a sleep and a wake-up if the peer is near.
  template <class Ready>
  [[nodiscard]] bool spin(const Ready& ready, bool polls_network) const {
    return spin_briefly(ready, polls_network) || yield_until(ready);
  }

  // The two halves of spin(). The first takes microseconds.
  template <class Ready>
  [[nodiscard]] bool spin_briefly(const Ready& ready, bool polls_network) const {
    if (ready()) return true;
    if (node_.is_crowded()) return false;
    // A look at the network is a system call, and takes as long as some thirty spins.
    for (int spins = (may_yield() ? 100 : 1000) / (polls_network ? 30 : 1); spins > 0; --spins) {
      relax();
      if (ready()) return true;
    }
    return false;
  }

  template <class Ready>
  [[nodiscard]] bool yield_until(const Ready& ready) const {
    // Where ranks outnumber CPUs, a yield lets a peer run, for a quarter of a sleep's cost.
    if (node_.is_crowded())
      return may_yield() && !has_quota_ && yield_for(crowded_yield_time, ready);
    return may_yield() && yield_for(yield_time, ready);
  }

  // Sleeps until `event` is notified or it is time for a health check, unless `ready()`, whose
  // answer it returns.
  template <class Ready>
  bool sleep_unless(shm::EventCount& event, const Ready& ready, bool needs_network) const {
    const Network::WatchdogScope watchdog(needs_network ? network_ : nullptr);
    return event.sleep_unless(ready, health_check_interval);
  }

  // These let the user end a wait. If they do, the group fails and their exception passes through.
  void check_interrupt() const { run_hook(check_interrupt_); }
  void handle_deadlock() const {
    run_hook(on_deadlock_);
    check_interrupt();
  }

  // Whether the calling thread is inside one of this group's hooks, as a signal handler is.
  [[nodiscard]] bool is_checking_interrupt() const;

 private:
  static constexpr std::chrono::microseconds yield_time{500};
  static constexpr std::chrono::microseconds crowded_yield_time{200};

  void run_hook(const std::function<void()>& hook) const;

  // A thread of ours shares its CPU with the user's computation, and would get it back late if it
  // yielded. A user's thread yields soon, in case the peer is waiting for this very CPU.
  static bool may_yield();
  // Returns the time after.
  static Clock::time_point yield(Clock::time_point before);

  template <class Ready>
  static bool yield_for(std::chrono::microseconds time, const Ready& ready) {
    for (auto now = Clock::now(), end = now + time; now < end;) {
      now = yield(now);
      if (ready()) return true;
    }
    return false;
  }

  Group& group_;
  shm::Node& node_;
  Network* network_;
  std::function<void()> check_interrupt_;
  std::function<void()> on_deadlock_;
  // Known for a crowded node only. Under a quota, a yield with nobody to yield to is paid for.
  bool has_quota_;
};

}  // namespace shoal
