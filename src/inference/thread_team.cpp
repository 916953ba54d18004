#include "inference/thread_team.h"

#include <sched.h>

#include <algorithm>
#include <exception>

#include "base/clock.h"
#include "base/relax.h"

namespace shoal::inference {
namespace {

// Spins, and then yields for a while in case the awaited thread needs this CPU.
template <class Ready>
bool comes_soon(const Ready& ready) {
  for (int spins = 0; spins < 1000; ++spins) {
    if (ready()) return true;
    relax();
  }
  for (const auto end = Clock::now() + Milliseconds(1); Clock::now() < end; sched_yield()) {
    if (ready()) return true;
  }
  return false;
}

}  // namespace

Range part_of(std::size_t total, std::size_t unit, std::size_t index, std::size_t count) {
  const auto start = [&](std::size_t part) {
    return std::min(divide_up(total, unit) * part / count * unit, total);
  };
  return {start(index), start(index + 1)};
}

void ThreadTeam::assemble(const Launcher& launch, const std::function<void(ThreadTeam&)>& lead) {
  ThreadTeam team;
  std::exception_ptr failure;
  launch([&](int index, int count) {
    if (index > 0) return team.serve(index);
    team.size_ = count;
    try {
      lead(team);
    } catch (...) {
      failure = std::current_exception();
    }
    team.post(nullptr, nullptr);
  });
  if (failure) std::rethrow_exception(failure);
}

void ThreadTeam::post(Call call, const void* task) {
  call_ = call;
  task_ = task;
  ++posted_;
  posted_.notify_all();
}

void ThreadTeam::wait_for_members() const {
  const std::size_t expected = posted_.load(std::memory_order_relaxed) * (size_ - 1);
  const auto are_done = [&] { return finished_.load(std::memory_order_acquire) == expected; };
  while (!comes_soon(are_done)) {
  }
}

void ThreadTeam::serve(std::size_t member) {
  for (std::uint32_t seen = 0;; ++seen) {
    // The leader may be waiting for another rank, however long that takes. A load follows the
    // wait, since ThreadSanitizer cannot see the one inside the C++ runtime.
    while (!comes_soon([&] { return posted_.load(std::memory_order_acquire) != seen; })) {
      posted_.wait(seen);
    }
    if (call_ == nullptr) return;
    call_(task_, member);
    finished_.fetch_add(1, std::memory_order_release);
  }
}

}  // namespace shoal::inference
