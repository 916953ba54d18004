#pragma once

#include <memory>
#include <vector>

#include "borrowed_arrays.h"
#include "shoal/work.h"
#include "without_gil.h"

namespace shoal::array_binding {

// An asynchronous call and its arrays. They are given back by whichever Python thread first sees
// that it is done, so the group's own threads never wait for the GIL. Use it with the GIL held.
class Pending {
 public:
  Pending(Work work, std::unique_ptr<BorrowedArrays> borrowed, bool is_receive)
      : work_(std::move(work)), borrowed_(std::move(borrowed)), is_receive_(is_receive) {}

  // Whether the call has ended, well or badly.
  bool done();

  // Returns whether it is done, and throws its error.
  bool wait(std::optional<std::chrono::milliseconds> timeout);

  [[nodiscard]] int source() const { return work_.source(); }

 private:
  Work work_;
  std::unique_ptr<BorrowedArrays> borrowed_;
  bool is_receive_;  // A collective writes its stand-ins back by itself.
};

// Keeps the arrays of calls whose handles were dropped.
class PendingCalls {
 public:
  std::shared_ptr<Pending> add(Work work, std::unique_ptr<BorrowedArrays> borrowed,
                               bool is_receive);

  // Forgets the calls that are done. With many under way, it looks only now and then.
  void tidy() {
    if (!calls_.empty() && ++skipped_ > calls_.size() / 8) sweep();
  }
  void sweep();

 private:
  std::vector<std::shared_ptr<Pending>> calls_;
  std::size_t skipped_ = 0;
};

}  // namespace shoal::array_binding
