#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <memory>

namespace shoal {

class Operation;

/// A handle to an asynchronous call. Copies refer to the same call. The call goes on if every
/// handle is dropped, and its buffers must live until it is done.
class Work {
 public:
  explicit Work(std::shared_ptr<Operation> operation) : operation_(std::move(operation)) {}

  /// Whether the call has ended, well or badly. Calls make progress without being waited for.
  [[nodiscard]] bool done() const;

  /// Returns when the call is done, and throws its error if it has one.
  void wait() const;

  /// As wait(), but returns false after `timeout`, leaving the call running.
  [[nodiscard]] bool wait_for(std::chrono::milliseconds timeout) const;

  /// The error of a call that is done, or null.
  [[nodiscard]] std::exception_ptr error() const;

  /// The rank that a receive that is done got its message from.
  [[nodiscard]] int source() const;

  /// Runs `callback` with the call's error (or null) when it is done: at once if it already is,
  /// otherwise on one of the group's threads. It may make further calls and wait for them, and
  /// must not throw.
  void then(std::function<void(const std::exception_ptr&)> callback) const;

 private:
  std::shared_ptr<Operation> operation_;
};

}  // namespace shoal
