#pragma once

#include <functional>
#include <memory>

namespace shoal {

// Runs each task at once on a thread of its own, reusing idle threads. Tasks never queue behind
// each other, so one may wait for another. There are no threads until there is a task.
class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  // Runs `task` on the caller's thread if the pool has stopped.
  void post(std::move_only_function<void()> task);

  // Waits for the tasks, other than the caller's own, and ends the threads.
  void stop();

  // Whether the calling thread belongs to some pool, and not to the user.
  static bool owns_this_thread();

 private:
  struct State;
  std::shared_ptr<State> state_;  // A task may destroy the pool, so its thread shares this.
};

}  // namespace shoal
