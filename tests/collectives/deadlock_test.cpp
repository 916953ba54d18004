// A main thread that waits for a worker's calls. tests/backend has the waits inside a group.

#include <future>

#include "base/clock.h"
#include "collectives/api.h"
#include "ranks.h"

namespace shoal::testing {
namespace {

// Rank 1 goes to `comm` and the others' workers to `part`, where they `wait` for it.
void cross_calls(Communicator& comm, Communicator& part,
                 const std::function<void(DeadlockWatch&, std::future<void>&)>& wait) {
  if (comm.rank() == 1) return comm.barrier();
  auto worker = std::async(std::launch::async, [&] { part.barrier(); });
  DeadlockWatch watch(part);
  wait(watch, worker);
}

void check_until_done(DeadlockWatch& watch, std::future<void>& worker) {
  while (worker.wait_for(health_check_interval) != std::future_status::ready) watch.check();
  worker.get();
}

TEST(Deadlocks, AWatchFailsBothGroups) {
  const auto body = [](Communicator& comm) {
    Communicator part = comm.split_part(0, "part");
    const std::string text =
        error_of(ErrorKind::mismatch, [&] { cross_calls(comm, part, check_until_done); });
    EXPECT_TRUE(text.contains("barrier(), call 1 of group \"default/part\"")) << text;
    error_of(ErrorKind::mismatch, [&] { comm.barrier(); });
    error_of(ErrorKind::mismatch, [&] { part.barrier(); });
  };
  EXPECT_EQ(run_as_processes(3, body), std::vector(3, 0));
}

TEST(Deadlocks, AWaitThatStopsEarlyFailsNothing) {
  const auto body = [](Communicator& comm) {
    Communicator part = comm.split_part(0);
    cross_calls(comm, part, [&](DeadlockWatch& watch, std::future<void>&) {
      while (!watch.is_deadlocked()) std::this_thread::sleep_for(health_check_interval);
      // The peer's wait goes on for longer than a deadlock may.
      std::this_thread::sleep_for(4s);
      comm.barrier();
    });
    if (comm.rank() == 1) part.barrier();
    EXPECT_FALSE(comm.failure() || part.failure());
  };
  EXPECT_EQ(run_as_processes(2, body), std::vector(2, 0));
}

TEST(Deadlocks, ASplitInheritsTheHookAndASectionDoesNotHoldItBack) {
  std::function<void()> hook;
  GroupOptions options = timing_out_after(60s);
  options.on_deadlock = [&] {
    if (hook) std::exchange(hook, nullptr)();
  };
  const auto body = [&](Communicator& comm) {
    Communicator part = comm.split_part(0);
    if (comm.rank() == 0) hook = [&] { comm.barrier(); };
    const UninterruptibleSection section;
    cross_calls(comm, part, check_until_done);
    if (comm.rank() == 1) part.barrier();
    EXPECT_FALSE(hook || comm.failure() || part.failure());
  };
  EXPECT_EQ(run_as_processes(2, body, options), std::vector(2, 0));
}

}  // namespace
}  // namespace shoal::testing
