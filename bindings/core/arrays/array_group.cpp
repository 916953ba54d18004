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

Output ArrayGroup::borrow_message(Loans& loans, py::handle array, bool is_send) {
  pending_.tidy();
  try {
    if (!is_send) return loans.write(array, "array");
    const Input data = loans.read(array, "array");
    loans.fill();
    return {const_cast<std::byte*>(data.data), data.count, data.type};
  } catch (const Unusable& problem) {
    throw Error(ErrorKind::invalid_argument,
                std::string(is_send ? "send: " : "recv: ") + problem.what());
  }
}

void ArrayGroup::send(py::handle array, int destination, int tag) {
  Loans loans;
  const Input data = borrow_message(loans, array, true);
  const WithoutGil released;
  comm_.send(data, destination, tag);
}

int ArrayGroup::recv(py::handle array, std::optional<int> source, int tag) {
  Loans loans;
  const Output data = borrow_message(loans, array, false);
  const WithoutGil released;
  const int sender = comm_.recv(data, source.value_or(any_source), tag);
  loans.write_back();
  return sender;
}

std::shared_ptr<Pending> ArrayGroup::isend(py::handle array, int destination, int tag) {
  auto loans = std::make_unique<Loans>();
  Work work = comm_.isend(borrow_message(*loans, array, true), destination, tag);
  return pending_.add(std::move(work), std::move(loans), false);
}

std::shared_ptr<Pending> ArrayGroup::irecv(py::handle array, std::optional<int> source, int tag) {
  auto loans = std::make_unique<Loans>();
  Work work = comm_.irecv(borrow_message(*loans, array, false), source.value_or(any_source), tag);
  return pending_.add(std::move(work), std::move(loans), true);
}

void ArrayGroup::close() {
  {
    const WithoutGil released;
    comm_.close();
  }
  pending_.sweep();
}

}  // namespace shoal::array_binding
