#include "array_group.h"

namespace py = pybind11;

namespace shoal::array_binding {

// The other ranks are told too. An asynchronous call raises without waiting for them.
void ArrayGroup::reject(const std::string& reason, bool is_async) {
  const WithoutGil released;
  if (!is_async) comm_.reject(reason);
  comm_.submit([reason](Communicator& comm) { comm.reject(reason); });
  throw Error(ErrorKind::invalid_argument, reason);
}

Output ArrayGroup::borrow_message(BorrowedArrays& borrowed, py::handle array, bool is_send) {
  pending_.tidy();
  try {
    if (!is_send) return borrowed.write(array, "array");
    const Input data = borrowed.read(array, "array");
    borrowed.fill();
    return {const_cast<std::byte*>(data.data), data.count, data.type};
  } catch (const Unusable& problem) {
    throw Error(ErrorKind::invalid_argument,
                std::string(is_send ? "send: " : "recv: ") + problem.what());
  }
}

void ArrayGroup::send(py::handle array, int destination, int tag) {
  BorrowedArrays borrowed;
  const Input data = borrow_message(borrowed, array, true);
  const WithoutGil released;
  comm_.send(data, destination, tag);
}

int ArrayGroup::recv(py::handle array, std::optional<int> source, int tag) {
  BorrowedArrays borrowed;
  const Output data = borrow_message(borrowed, array, false);
  const WithoutGil released;
  const int sender = comm_.recv(data, source.value_or(any_source), tag);
  borrowed.write_back();
  return sender;
}

std::shared_ptr<Pending> ArrayGroup::isend(py::handle array, int destination, int tag) {
  auto borrowed = std::make_unique<BorrowedArrays>();
  Work work = comm_.isend(borrow_message(*borrowed, array, true), destination, tag);
  return pending_.add(std::move(work), std::move(borrowed), false);
}

std::shared_ptr<Pending> ArrayGroup::irecv(py::handle array, std::optional<int> source, int tag) {
  auto borrowed = std::make_unique<BorrowedArrays>();
  Work work =
      comm_.irecv(borrow_message(*borrowed, array, false), source.value_or(any_source), tag);
  return pending_.add(std::move(work), std::move(borrowed), true);
}

void ArrayGroup::close() {
  {
    const WithoutGil released;
    comm_.close();
  }
  pending_.sweep();
}

}  // namespace shoal::array_binding
