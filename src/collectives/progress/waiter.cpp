#include "collectives/progress/waiter.h"

#include <sched.h>

#include <format>
#include <optional>

#include "host/cpus.h"

namespace shoal {
namespace {

// A hook that this thread is inside. A signal handler's own waits can run further ones.
struct RunningHook {
  const Waiter* waiter;
  const RunningHook* outer;
};

thread_local const RunningHook* running_hook = nullptr;
thread_local std::optional<Clock::time_point> no_yields_until;

}  // namespace

Waiter::Waiter(Group& group, shm::Node& node, Network* network,
               std::function<void()> check_interrupt, std::function<void()> on_deadlock)
    : group_(group),
      node_(node),
      network_(network),
      check_interrupt_(std::move(check_interrupt)),
      on_deadlock_(std::move(on_deadlock)),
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

void Waiter::run_hook(const std::function<void()>& hook) const {
  if (!hook || ThreadPool::owns_this_thread()) return;
  const RunningHook running{this, running_hook};
  running_hook = &running;
  try {
    hook();
    running_hook = running.outer;
  } catch (...) {
    running_hook = running.outer;
    node_.report(
        {ErrorKind::aborted, std::format("{} of group \"{}\" was interrupted",
                                         node_.name_of(node_.rank()), node_.group_name())});
    throw;
  }
}

bool Waiter::is_checking_interrupt() const {
  for (const RunningHook* hook = running_hook; hook != nullptr; hook = hook->outer) {
    if (hook->waiter == this) return true;
  }
  return false;
}

}  // namespace shoal
