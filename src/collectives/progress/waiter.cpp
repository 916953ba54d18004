#include "collectives/progress/waiter.h"

#include <sched.h>

#include <format>
#include <optional>

#include "host/cpus.h"

namespace shoal {
namespace {

thread_local const Waiter* checking = nullptr;
thread_local std::optional<Clock::time_point> no_yields_until;

}  // namespace

Waiter::Waiter(shm::Node& node, Network* network, std::function<void()> check_interrupt)
    : node_(node),
      network_(network),
      check_interrupt_(std::move(check_interrupt)),
      has_quota_(node.is_crowded() && host::cpu_quota().has_value()) {}

bool Waiter::may_yield() {
  if (no_yields_until && Clock::now() >= *no_yields_until) no_yields_until.reset();
  return !no_yields_until && !ThreadPool::owns_this_thread();
}

// A yield to a thread that computes loses the CPU for a whole time slice, where a sleeper that is
// woken gets it back at once. After such a yield this thread makes none for twenty times as long.
Clock::time_point Waiter::yield(Clock::time_point before) {
  sched_yield();
  const auto now = Clock::now();
  if (now - before > Milliseconds(1)) {
    no_yields_until = now + 20 * std::min<Clock::duration>(now - before, Milliseconds(10));
  }
  return now;
}

void Waiter::check_interrupt() const {
  if (!check_interrupt_ || ThreadPool::owns_this_thread()) return;
  const Waiter* outer = std::exchange(checking, this);
  try {
    check_interrupt_();
    checking = outer;
  } catch (...) {
    checking = outer;
    node_.report(
        {ErrorKind::aborted, std::format("{} of group \"{}\" was interrupted",
                                         node_.name_of(node_.rank()), node_.group_name())});
    throw;
  }
}

bool Waiter::is_checking_interrupt() const {
  return checking == this;
}

}  // namespace shoal
