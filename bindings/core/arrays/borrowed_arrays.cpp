#include "borrowed_arrays.h"

#include <string>

#include "host/api.h"
#include "layout.h"

namespace py = pybind11;

namespace shoal::array_binding {
namespace {

template <class Array, class Borrow>
Parts<Array> parts_of(py::handle arrays, const char* argument, const Borrow& borrow) {
  if (!PyList_Check(arrays.ptr()) && !PyTuple_Check(arrays.ptr())) return borrow(arrays, argument);
  std::vector<Array> list;
  for (const py::handle array : arrays) {
    list.push_back(borrow(array, (argument + ('[' + std::to_string(list.size()) + ']')).c_str()));
  }
  return list;
}

}  // namespace

Output BorrowedArrays::borrow(py::handle array, bool is_read, bool is_written) {
  if (borrowed_.empty()) borrowed_.reserve(2);
  Borrowed& one = borrowed_.emplace_back(Borrowed{export_of(array), nullptr, is_read, is_written});
  const dlpack::Tensor& tensor = *one.array.tensor;
  const auto type = type_of(tensor);
  if (!type) {
    throw Unusable("has a type that Shoal does not know (DLPack code " +
                   std::to_string(static_cast<int>(tensor.code)) + ", " +
                   std::to_string(tensor.bits * tensor.lanes) +
                   " bits). To move it, view it as integers.");
  }
  if (is_written && !one.array.is_writable) {
    throw Unusable("is read-only, and this call writes to it. Pass a writable array.");
  }
  const std::size_t count = count_of(tensor);
  if (count == 0) return {nullptr, 0, *type};
  if (tensor.data == nullptr) throw Unusable("has no memory of its own");
  if (is_dense(tensor)) return {first_of(tensor), count, *type};

  if (is_written && strided(tensor).may_overlap_itself()) {
    throw Unusable("has elements that may share memory, and this call writes to it. Pass a copy.");
  }
  try {
    one.stand_in = host::temporary_block(count * size_of(*type));
  } catch (const std::bad_alloc&) {
    throw Unusable("is not contiguous, and there is no memory for a contiguous copy");
  }
  return {one.stand_in.get(), count, *type};
}

Output BorrowedArrays::borrow(py::handle array, bool is_read, bool is_written,
                              const char* argument) {
  try {
    return borrow(array, is_read, is_written);
  } catch (const Unusable& problem) {
    throw Unusable(std::string("`") + argument + "` " + problem.what());
  }
}

Input BorrowedArrays::read(py::handle array, const char* argument) {
  return borrow(array, true, false, argument);
}

Output BorrowedArrays::write(py::handle array, const char* argument) {
  return borrow(array, false, true, argument);
}

Output BorrowedArrays::update(py::handle array, const char* argument) {
  return borrow(array, true, true, argument);
}

Parts<Input> BorrowedArrays::read_parts(py::handle arrays, const char* argument) {
  return parts_of<Input>(arrays, argument,
                         [this](py::handle array, const char* name) { return read(array, name); });
}

Parts<Output> BorrowedArrays::write_parts(py::handle arrays, const char* argument) {
  return parts_of<Output>(
      arrays, argument, [this](py::handle array, const char* name) { return write(array, name); });
}

void BorrowedArrays::fill() const {
  for (const Borrowed& one : borrowed_) {
    if (one.stand_in && one.is_read) strided(*one.array.tensor).pack(one.stand_in.get());
  }
}

void BorrowedArrays::write_back() const {
  for (const Borrowed& one : borrowed_) {
    if (one.stand_in && one.is_written) strided(*one.array.tensor).unpack(one.stand_in.get());
  }
}

}  // namespace shoal::array_binding
