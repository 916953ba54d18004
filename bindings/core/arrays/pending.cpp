#include "pending.h"

namespace py = pybind11;

namespace shoal::array_binding {

bool Pending::done() {
  if (!work_.done()) return false;
  const std::unique_ptr<BorrowedArrays> borrowed = std::move(borrowed_);
  if (borrowed && is_receive_ && !work_.error()) borrowed->write_back();
  return true;
}

bool Pending::wait(std::optional<std::chrono::milliseconds> timeout) {
  try {
    const WithoutGil released;
    timeout ? (void)work_.wait_for(*timeout) : work_.wait();
  } catch (const py::error_already_set& interrupt) {
    done();
    // The call keeps this as its error, and pybind11 raises each such object only once.
    py::set_error(interrupt.type(), interrupt.value());
    throw py::error_already_set();
  } catch (...) {
    done();
    throw;
  }
  // A call that has ended since the timeout ran out may have an error.
  return done() && (!work_.error() || wait(std::nullopt));
}

std::shared_ptr<Pending> PendingCalls::add(Work work, std::unique_ptr<BorrowedArrays> borrowed,
                                           bool is_receive) {
  return calls_.emplace_back(
      std::make_shared<Pending>(std::move(work), std::move(borrowed), is_receive));
}

// Giving an array back can run any Python code, and so let other threads change the list.
void PendingCalls::sweep() {
  skipped_ = 0;
  for (std::shared_ptr<Pending>& call : std::exchange(calls_, {})) {
    if (!call->done()) calls_.push_back(std::move(call));
  }
}

}  // namespace shoal::array_binding
