#pragma once

#include <condition_variable>
#include <deque>
#include <thread>

#include "collectives/progress/operation.h"
#include "collectives/progress/progress_thread.h"
#include "collectives/progress/waiter.h"

namespace shoal {

// Runs a rank's collectives one at a time, in the order they were issued. Each takes a ticket. A
// blocking call waits for its turn and runs on its own thread. A job is run by the pool, or by a
// thread that waits for it before the pool has started on it.
class JobQueue {
 public:
  JobQueue(ThreadPool& pool, const Waiter& waiter) : pool_(pool), waiter_(waiter) {}

  // Holds the turn for a blocking call.
  class Turn {
   public:
    explicit Turn(JobQueue& queue);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { queue_.pass_turn(); }

   private:
    JobQueue& queue_;
  };

  [[nodiscard]] bool is_my_turn() const {
    return holder_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  // Nothing runs or is queued. In this order, a call that is under way throughout is never missed.
  [[nodiscard]] bool is_idle() const {
    const std::uint64_t served = serving_;
    return served == issued_;
  }

  // `owner` is what keeps this queue alive.
  std::shared_ptr<Operation> submit(std::move_only_function<void()> task,
                                    const std::shared_ptr<void>& owner);

  // Waits until nothing runs or is queued. Returns whether that happened by the deadline.
  bool wait_until_idle(std::optional<Clock::time_point> deadline);

 private:
  struct Job;

  void pass_turn();
  [[nodiscard]] bool front_may_run() const;
  void run_front(std::unique_lock<std::mutex>& lock);
  void drain();
  bool wait_for(Job& job, std::optional<Clock::time_point> deadline);
  template <class Ready>
  bool wait(std::unique_lock<std::mutex>& lock, std::optional<Clock::time_point> deadline,
            std::exception_ptr& interrupt, const Ready& ready);

  ThreadPool& pool_;
  const Waiter& waiter_;

  // With nothing else under way, a blocking call changes these two and takes no lock. Whoever
  // waits has first changed `issued_` or `watchers_`, and whoever passes the turn reads those
  // after changing `serving_`. All are sequentially consistent, so one of the two sees the other.
  std::atomic<std::uint64_t> issued_ = 0;
  std::atomic<std::uint64_t> serving_ = 0;
  std::atomic<int> watchers_ = 0;
  std::atomic<std::thread::id> holder_;

  std::mutex mutex_;
  std::condition_variable turn_passed_;
  std::deque<std::shared_ptr<Job>> jobs_;
  ProgressThread progress_thread_{pool_, ProgressThread::Start::on_waking, [this] { drain(); }};
};

}  // namespace shoal
