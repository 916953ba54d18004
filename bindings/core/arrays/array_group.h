#pragma once

#include <string>

#include "pending.h"
#include "shoal/communicator.h"

namespace shoal::array_binding {

// A Communicator that takes Python arrays. Use it with the GIL held.
class ArrayGroup {
 public:
  explicit ArrayGroup(Communicator comm) : comm_(std::move(comm)) {}

  // Our threads have stopped before the arrays that they use are given back.
  ~ArrayGroup() {
    const WithoutGil released;
    const Communicator closing = std::move(comm_);
  }

  Communicator& comm() { return comm_; }

  // `prepare(borrowed)` checks and borrows the arguments, and returns what makes the collective on
  // a Communicator. Returns a Pending, or None for a blocking call.
  template <class Prepare>
  pybind11::object collective(const char* name, bool is_async, const Prepare& prepare) {
    pending_.tidy();
    try {
      if (is_async) return start(prepare);
      BorrowedArrays borrowed;
      const auto call = prepare(borrowed);
      const WithoutGil released;
      comm_.run([&](Communicator& comm) { perform(borrowed, call, comm); });
    } catch (const Unusable& problem) {
      reject(std::string(name) + ": " + problem.what(), is_async);
    }
    return pybind11::none();
  }

  void send(pybind11::handle array, int destination, int tag);
  int recv(pybind11::handle array, std::optional<int> source, int tag);
  std::shared_ptr<Pending> isend(pybind11::handle array, int destination, int tag);
  std::shared_ptr<Pending> irecv(pybind11::handle array, std::optional<int> source, int tag);

  void close();

 private:
  // Stand-ins are filled in the call's turn, since an earlier call may still be writing the array.
  template <class Call>
  static void perform(const BorrowedArrays& borrowed, const Call& call, Communicator& comm) {
    borrowed.fill();
    call(comm);
    borrowed.write_back();
  }

  template <class Prepare>
  pybind11::object start(const Prepare& prepare) {
    auto borrowed = std::make_unique<BorrowedArrays>();
    Work work = comm_.submit([&held = *borrowed, call = prepare(*borrowed)](Communicator& comm) {
      perform(held, call, comm);
    });
    return pybind11::cast(pending_.add(std::move(work), std::move(borrowed), false));
  }

  [[noreturn]] void reject(const std::string& reason, bool is_async);

  Output borrow_message(BorrowedArrays& borrowed, pybind11::handle array, bool is_send);

  PendingCalls pending_;
  Communicator comm_;
};

}  // namespace shoal::array_binding
