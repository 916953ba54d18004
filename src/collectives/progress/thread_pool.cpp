#include "collectives/progress/thread_pool.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

namespace shoal {
namespace {

thread_local bool in_pool = false;

}  // namespace

struct ThreadPool::State {
  void serve() {
    in_pool = true;
    pthread_setname_np(pthread_self(), "shoal");
    std::unique_lock lock(mutex);
    while (true) {
      wake.wait(lock, [&] { return stopped || !tasks.empty(); });
      if (tasks.empty()) return;
      auto task = std::move(tasks.front());
      tasks.pop_front();
      --idle;
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
      ++idle;
    }
  }

  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::move_only_function<void()>> tasks;
  std::vector<std::thread> threads;
  std::size_t idle = 0;
  bool stopped = false;
};

ThreadPool::ThreadPool() : state_(std::make_shared<State>()) {}

void ThreadPool::post(std::move_only_function<void()> task) {
  std::unique_lock lock(state_->mutex);
  if (state_->stopped) {
    lock.unlock();
    return task();
  }
  if (state_->idle == state_->tasks.size()) {
    state_->threads.emplace_back([state = state_] { state->serve(); });
    ++state_->idle;
  }
  state_->tasks.push_back(std::move(task));
  lock.unlock();
  state_->wake.notify_one();
}

void ThreadPool::stop() {
  std::unique_lock lock(state_->mutex);
  state_->stopped = true;
  std::vector<std::thread> threads = std::move(state_->threads);
  lock.unlock();
  state_->wake.notify_all();
  for (std::thread& thread : threads) {
    thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
  }
}

bool ThreadPool::owns_this_thread() {
  return in_pool;
}

}  // namespace shoal
