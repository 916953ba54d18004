#include "rendezvous/store/timed_store.h"

#include <future>
#include <thread>

#include "base/fail.h"

namespace shoal {

void TimedStore::set(const std::string& key, const std::string& value) {
  ask([store = store_, key, value] {
    store->set(key, value);
    return Answer();
  });
}

TimedStore::Answer TimedStore::find(const std::string& key) {
  return ask([store = store_, key] { return store->find(key); });
}

TimedStore::Answer TimedStore::ask(std::function<Answer()> question) {
  const auto give_up = [&] {
    fail(ErrorKind::timeout,
         "the job's store on {} did not answer within {:g} s, so the process that keeps it is "
         "stopped, or its host is down or cut off",
         host().value_or("this host"), seconds_in(timeout_));
  };
  if (is_stuck_) give_up();
  std::packaged_task<Answer()> task(std::move(question));
  std::future<Answer> answer = task.get_future();
  std::thread thread(std::move(task));
  try {
    const auto deadline = deadline_after(timeout_);
    while (answer.wait_for(health_check_interval) != std::future_status::ready) {
      if (check_interrupt_) check_interrupt_();
      if (Clock::now() > deadline) give_up();
    }
  } catch (...) {
    is_stuck_ = true;
    thread.detach();
    throw;
  }
  thread.join();
  return answer.get();
}

}  // namespace shoal
