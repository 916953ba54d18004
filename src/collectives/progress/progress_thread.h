#pragma once

#include <condition_variable>
#include <mutex>

#include "collectives/progress/thread_pool.h"

namespace shoal {

// Has a pool thread do work that the caller may well do itself first, by waiting for it.
//
// Waking a thread costs ten times as much as a small collective. So the thread stays on duty while
// calls keep coming, and looks for work between naps. Only a call that finds it off duty wakes it.
class ProgressThread {
 public:
  enum class Start : std::uint8_t { on_waking, after_a_nap };

  // `work` returns when there is nothing left to do.
  ProgressThread(ThreadPool& pool, Start start, std::function<void()> work)
      : pool_(pool), start_(start), work_(std::move(work)) {}

  // The work starts within a nap. `owner` is what keeps this object alive.
  void call(const std::shared_ptr<void>& owner);

  // Ends the nap, if there has been a call.
  void hurry();

 private:
  void serve();

  ThreadPool& pool_;
  Start start_;
  std::function<void()> work_;

  std::mutex mutex_;
  std::condition_variable alarm_;
  bool on_duty_ = false;
  bool called_ = false;
  bool hurried_ = false;
};

}  // namespace shoal
