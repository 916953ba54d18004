#include "collectives/progress/job_queue.h"

#include "base/fail.h"

namespace shoal {

struct JobQueue::Job final : Operation {
  Job(JobQueue& queue, std::move_only_function<void()> task, std::shared_ptr<void> owner)
      : queue(queue), task(std::move(task)), owner(std::move(owner)) {}

  bool wait(std::optional<Clock::time_point> deadline) override {
    return queue.wait_for(*this, deadline);
  }

  void hurry() override { queue.progress_thread_.hurry(); }

  JobQueue& queue;
  std::move_only_function<void()> task;
  std::shared_ptr<void> owner;
  std::uint64_t ticket = 0;
};

// An interrupt fails the group, which soon ends whatever runs. The wait goes on until then, so
// that the caller may free its buffers, and the caller rethrows `interrupt`.
template <class Ready>
bool JobQueue::wait(std::unique_lock<std::mutex>& lock, std::optional<Clock::time_point> deadline,
                    std::exception_ptr& interrupt, const Ready& ready) {
  if (ready()) return true;
  progress_thread_.hurry();
  DeadlockWatch watch = waiter_.watch();
  for (HealthCheckTimer clock; !ready();) {
    const auto next_check = Clock::now() + health_check_interval;
    const auto until = interrupt ? next_check : std::min(next_check, deadline.value_or(next_check));
    if (turn_passed_.wait_until(lock, until, ready)) break;
    if (interrupt) continue;
    if (deadline && Clock::now() >= *deadline) return false;
    if (!clock.is_due()) continue;
    lock.unlock();
    try {
      deadline ? watch.check_interrupt() : watch.check();
    } catch (...) {
      interrupt = std::current_exception();
    }
    lock.lock();
  }
  return true;
}

JobQueue::Turn::Turn(JobQueue& queue) : queue_(queue) {
  const std::uint64_t ticket = queue.issued_++;
  if (queue.serving_ != ticket) {
    std::exception_ptr interrupt;
    std::unique_lock lock(queue.mutex_);
    queue.wait(lock, std::nullopt, interrupt, [&] { return queue.serving_ == ticket; });
    lock.unlock();
    if (interrupt) {
      queue.pass_turn();
      std::rethrow_exception(interrupt);
    }
  }
  queue.holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
}

void JobQueue::pass_turn() {
  holder_.store({}, std::memory_order_relaxed);
  if (++serving_ == issued_ && watchers_ == 0) return;
  const std::lock_guard lock(mutex_);
  turn_passed_.notify_all();
}

std::shared_ptr<Operation> JobQueue::submit(std::move_only_function<void()> task,
                                            const std::shared_ptr<void>& owner) {
  auto job = std::make_shared<Job>(*this, std::move(task), owner);
  std::unique_lock lock(mutex_);
  job->ticket = issued_++;
  jobs_.push_back(job);
  lock.unlock();
  progress_thread_.call(owner);
  return job;
}

bool JobQueue::front_may_run() const {
  return !jobs_.empty() && jobs_.front()->ticket == serving_;
}

void JobQueue::run_front(std::unique_lock<std::mutex>& lock) {
  std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  std::exception_ptr error;
  try {
    job->task();
  } catch (...) {
    error = std::current_exception();
  }
  job->finish(std::move(error), pool_);
  pass_turn();
  // What the task holds may take a lock of the user's to release, so ours is not held.
  job->task = nullptr;
  job.reset();
  lock.lock();
}

void JobQueue::drain() {
  std::unique_lock lock(mutex_);
  while (true) {
    turn_passed_.wait(lock, [&] { return jobs_.empty() || front_may_run(); });
    if (jobs_.empty()) break;
    run_front(lock);
  }
}

bool JobQueue::wait_for(Job& job, std::optional<Clock::time_point> deadline) {
  if (is_my_turn()) fail(ErrorKind::invalid_argument, "a job cannot wait for a later job");
  const auto mine_to_run = [&] {
    return !deadline && front_may_run() && jobs_.front().get() == &job;
  };
  std::exception_ptr interrupt;
  std::unique_lock lock(mutex_);
  ++watchers_;
  wait(lock, deadline, interrupt, [&] { return job.is_done() || mine_to_run(); });
  --watchers_;
  if (mine_to_run()) {
    run_front(lock);
    turn_passed_.notify_all();
  }
  if (interrupt) std::rethrow_exception(interrupt);
  return job.is_done();
}

bool JobQueue::wait_until_idle(std::optional<Clock::time_point> deadline) {
  std::exception_ptr interrupt;
  std::unique_lock lock(mutex_);
  ++watchers_;
  const bool idle = wait(lock, deadline, interrupt, [&] { return serving_ == issued_; });
  --watchers_;
  if (interrupt) std::rethrow_exception(interrupt);
  return idle;
}

}  // namespace shoal
