#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "base/process.h"
#include "collectives/progress/thread_pool.h"

namespace shoal {

// What a Work refers to: a job or a message.
class Operation {
 public:
  using Callback = std::function<void(const std::exception_ptr&)>;

  virtual ~Operation() = default;

  // Returns whether it is done. Without a deadline it waits until it is.
  virtual bool wait(std::optional<Clock::time_point> deadline) = 0;

  // Somebody needs it done, and will not call wait().
  virtual void hurry() = 0;

  [[nodiscard]] bool is_done() const { return done_.load(std::memory_order_acquire); }

  // These two are set before it is done, and never after.
  [[nodiscard]] const std::exception_ptr& error() const { return error_; }
  int source = -1;

  void then(Callback callback);

  // Callbacks run on `pool`, since they may block.
  void finish(std::exception_ptr error, ThreadPool& pool);

  // Throws in a forked child, where nothing would ever finish the operation.
  void check_process() const;

 private:
  std::uint64_t fork_depth_ = fork_depth();
  std::mutex mutex_;
  std::atomic<bool> done_ = false;
  std::exception_ptr error_;
  std::vector<Callback> callbacks_;
};

[[noreturn]] void fail_in_forked_child();

}  // namespace shoal
