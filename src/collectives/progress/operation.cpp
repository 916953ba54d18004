#include "collectives/progress/operation.h"

#include "base/fail.h"
#include "shoal/work.h"

namespace shoal {

void Operation::then(Callback callback) {
  std::unique_lock lock(mutex_);
  if (!is_done()) {
    callbacks_.push_back(std::move(callback));
    lock.unlock();
    return hurry();
  }
  lock.unlock();
  callback(error_);
}

void Operation::finish(std::exception_ptr error, ThreadPool& pool) {
  std::unique_lock lock(mutex_);
  error_ = error;
  std::vector<Callback> callbacks = std::move(callbacks_);
  done_.store(true, std::memory_order_release);
  lock.unlock();
  if (callbacks.empty()) return;
  pool.post([callbacks = std::move(callbacks), error = std::move(error)] {
    for (const Callback& callback : callbacks) callback(error);
  });
}

void Operation::check_process() const {
  if (fork_depth_ != fork_depth()) fail_in_forked_child();
}

void fail_in_forked_child() {
  fail(ErrorKind::invalid_argument,
       "this process is a forked child (a DataLoader worker, perhaps), and the group belongs to "
       "its parent. Only the process that joined a group can use it.");
}

bool Work::done() const {
  return operation_->is_done();
}

void Work::wait() const {
  if (!done()) {
    operation_->check_process();
    operation_->wait(std::nullopt);
  }
  if (operation_->error()) std::rethrow_exception(operation_->error());
}

bool Work::wait_for(std::chrono::milliseconds timeout) const {
  if (!done()) {
    operation_->check_process();
    if (!operation_->wait(deadline_after(timeout))) return false;
  }
  wait();
  return true;
}

std::exception_ptr Work::error() const {
  return done() ? operation_->error() : nullptr;
}

int Work::source() const {
  return done() ? operation_->source : -1;
}

void Work::then(std::function<void(const std::exception_ptr&)> callback) const {
  operation_->check_process();
  operation_->then(std::move(callback));
}

}  // namespace shoal
