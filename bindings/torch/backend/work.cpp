#include "backend/work.h"

#include <ATen/record_function.h>
#include <c10/core/DeviceGuard.h>

#include "errors.h"

namespace shoal::torch_binding {
namespace {

std::optional<std::vector<at::Tensor>> for_profiler(at::TensorList inputs) {
  if (!at::hasCallbacks()) return std::nullopt;
  return inputs.vec();
}

// An error that can be kept, and thrown many times on any thread, as a Python one cannot.
std::exception_ptr for_keeping(const std::exception_ptr& error) {
  if (!error) return nullptr;
  try {
    try {
      std::rethrow_exception(error);
    } catch (const Error& ours) {
      throw_as_torch_error(ours);
    }
  } catch (const c10::Error&) {
    return std::current_exception();
  } catch (const std::exception& other) {
    return std::make_exception_ptr(
        c10::DistBackendError({__func__, __FILE__, __LINE__}, other.what()));
  }
  return error;
}

void await_own_signal_if_ours(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& ours) {
    await_own_signal(ours);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller throws it
  }
}

}  // namespace

TorchWork::TorchWork(int rank, c10d::OpType type, const char* title, at::TensorList inputs,
                     std::vector<at::Tensor> outputs, std::uint64_t number)
    : Work(rank, type, at::hasCallbacks() ? title : nullptr, for_profiler(inputs)),
      outputs_(std::move(outputs)),
      number_(number) {}

// A message goes on when its handle is dropped, and needs its tensor until it is done.
TorchWork::~TorchWork() {
  if (is_done() || !c10d::isP2POp(opType_)) return;
  try {
    work_->then([tensors = std::move(outputs_)](const std::exception_ptr&) {});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a forked child runs no message
  }
}

void TorchWork::follow(shoal::Work work, std::optional<Arrays> arrays) {
  work_ = std::move(work);
  if (arrays && arrays->has_stand_ins()) arrays_ = std::move(arrays);
  if (arrays_ || recordFunctionEndCallback_) settle_when_done();
}

void TorchWork::settle_when_done() {
  work_->then(
      [self = c10::intrusive_ptr<TorchWork>::reclaim_copy(this)](const auto&) { self->settle(); });
}

void TorchWork::settle() {
  std::exception_ptr error = work_ ? for_keeping(work_->error()) : nullptr;
  std::unique_lock lock(settle_mutex_);
  if (std::exchange(settled_, true)) return;
  try {
    if (arrays_ && !error) arrays_->write_back();
  } catch (const std::exception&) {  // A device has failed.
    error = for_keeping(std::current_exception());
  }
  finish(error);
  const auto future = future_;
  lock.unlock();
  if (future) complete(*future);
}

void TorchWork::complete(c10::ivalue::Future& future) const {
  if (const auto error = Work::exception()) return future.setError(error);
  // The future runs its callbacks on the device that is current now.
  c10::OptionalDeviceGuard guard;
  if (!outputs_.empty() && !outputs_[0].is_cpu()) guard.reset_device(outputs_[0].device());
  future.markCompleted(c10::IValue(outputs_));
}

bool TorchWork::isCompleted() {
  if (!is_done()) return false;
  settle();
  return true;
}

std::exception_ptr TorchWork::exception() const {
  return work_ ? for_keeping(work_->error()) : nullptr;
}

std::vector<at::Tensor> TorchWork::result() {
  TORCH_CHECK(isCompleted(), "shoal: this call has not finished; wait() for it first");
  return outputs_;
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  if (!is_done()) {
    try {
      if (timeout == kNoTimeout) {
        work_->wait();
      } else if (!work_->wait_for(timeout)) {
        throw Error(ErrorKind::timeout, c10::str("the wait timed out after ", timeout.count(),
                                                 " ms; the call goes on"));
      }
    } catch (const Error& error) {
      if (!is_done()) throw_for_torch(error);
    }
  }
  settle();
  if (const auto error = Work::exception()) {
    await_own_signal_if_ours(work_ ? work_->error() : nullptr);
    std::rethrow_exception(error);
  }
  // Another thread may have settled, and be about to complete the future.
  std::unique_lock lock(settle_mutex_);
  const auto future = future_;
  lock.unlock();
  if (future) future->wait();
  return true;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  std::unique_lock lock(settle_mutex_);
  if (future_) return future_;
  // A future that knows its device keeps what its callbacks launch in order with its waiters.
  std::vector<c10::Device> devices;
  if (!outputs_.empty() && !outputs_[0].is_cpu()) devices.push_back(outputs_[0].device());
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()),
                                                     std::move(devices));
  const bool settled = settled_;
  lock.unlock();
  if (settled) {
    complete(*future_);
  } else {
    work_ ? settle_when_done() : settle();
  }
  return future_;
}

bool WorkBatch::isCompleted() {
  return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
}

bool WorkBatch::wait(std::chrono::milliseconds timeout) {
  return std::ranges::all_of(works_, [&](const auto& work) { return work->wait(timeout); });
}

c10::intrusive_ptr<c10::ivalue::Future> WorkBatch::getFuture() {
  c10::List<c10::intrusive_ptr<c10::ivalue::Future>> futures(
      c10::FutureType::create(c10::ListType::create(c10::TensorType::get())));
  for (const auto& work : works_) futures.push_back(work->getFuture());
  return c10::collectAll(futures);
}

}  // namespace shoal::torch_binding
