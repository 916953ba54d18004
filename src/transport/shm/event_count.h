#pragma once

#include <atomic>
#include <cstdint>

#include "base/clock.h"

namespace shoal::shm {

// Lets threads of several processes sleep until a condition in shared memory may have changed.
// All zeros is a valid EventCount.
//
// No wake-up is lost. The notifier changes the condition and then looks for sleepers; a sleeper
// counts itself in and then tests the condition. Each puts a sequentially consistent fence between
// its two steps, so at least one sees the other. If the notifier sees the sleeper it changes
// `epoch_`, which the sleeper read before its test, and the kernel refuses to start that sleep.
class alignas(128) EventCount {
 public:
  // Call after changing the condition.
  void notify_all() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (sleepers_.load(std::memory_order_relaxed) != 0) wake();
  }

  // Sleeps for `limit` at most, unless `ready()`, whose answer it returns.
  template <class Ready>
  bool sleep_unless(const Ready& ready, Milliseconds limit) {
    sleepers_.fetch_add(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const std::uint32_t epoch = epoch_.load(std::memory_order_acquire);
    const bool is_ready = ready();
    if (!is_ready) sleep(epoch, limit);
    sleepers_.fetch_sub(1, std::memory_order_relaxed);
    return is_ready;
  }

 private:
  void wake();
  void sleep(std::uint32_t epoch, Milliseconds limit);

  std::atomic<std::uint32_t> epoch_;
  std::atomic<std::uint32_t> sleepers_;
};

}  // namespace shoal::shm
