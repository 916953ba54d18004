#pragma once

#include <variant>
#include <vector>

#include "export.h"
#include "shoal/array.h"

namespace shoal::array_binding {

// One array to be cut evenly, or a list with one for each rank.
template <class Array>
using Parts = std::variant<Array, std::vector<Array>>;

// The Python arrays that one call has borrowed. A dense copy stands in for each that is not dense.
// Only fill() and write_back() may run without the GIL.
class BorrowedArrays {
 public:
  // These throw Unusable, naming `argument`.
  Input read(pybind11::handle array, const char* argument);
  Output write(pybind11::handle array, const char* argument);
  Output update(pybind11::handle array, const char* argument);
  Parts<Input> read_parts(pybind11::handle arrays, const char* argument);
  Parts<Output> write_parts(pybind11::handle arrays, const char* argument);

  // Copies inputs to their stand-ins, and the stand-ins of outputs back.
  void fill() const;
  void write_back() const;

 private:
  struct Borrowed {
    Export array;
    std::shared_ptr<std::byte> stand_in;
    bool is_read;
    bool is_written;
  };

  Output borrow(pybind11::handle array, bool is_read, bool is_written);
  Output borrow(pybind11::handle array, bool is_read, bool is_written, const char* argument);

  std::vector<Borrowed> borrowed_;
};

}  // namespace shoal::array_binding
