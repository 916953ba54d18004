#include "collectives/progress/progress_thread.h"

#include <chrono>
#include <utility>

namespace shoal {

void ProgressThread::call(const std::shared_ptr<void>& owner) {
  std::unique_lock lock(mutex_);
  called_ = true;
  if (std::exchange(on_duty_, true)) return;
  hurried_ = start_ == Start::on_waking;
  lock.unlock();
  pool_.post([this, owner] { serve(); });
}

void ProgressThread::hurry() {
  std::unique_lock lock(mutex_);
  if (!called_ || std::exchange(hurried_, true)) return;
  lock.unlock();
  alarm_.notify_one();
}

void ProgressThread::serve() {
  constexpr std::chrono::microseconds nap{200};
  std::unique_lock lock(mutex_);
  while (true) {
    alarm_.wait_for(lock, nap, [&] { return hurried_; });
    hurried_ = false;
    if (!std::exchange(called_, false)) break;
    lock.unlock();
    work_();
    lock.lock();
  }
  on_duty_ = false;
}

}  // namespace shoal
