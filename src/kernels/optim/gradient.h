#pragma once

#include <algorithm>

#include "shoal/array.h"

namespace shoal::kernels {

// The type in which gradients are summed and optimizer state is kept, for weights of `type`.
constexpr DataType wide_type_for(DataType type) {
  return type == DataType::float64 ? type : DataType::float32;
}

// How large some values are. `squares` is not finite if any value is not.
struct Magnitude {
  void add(const Magnitude& other) {
    squares += other.squares;
    largest = std::max(largest, other.largest);
  }

  double squares = 0;
  double largest = 0;
};

// Each of these takes float16, bfloat16, float32 or float64. A `sum` has the wide type of `values`
// and the same count.

Magnitude measure(Input values);

// sum = values
Magnitude assign(Output sum, Input values);

// sum = sum * carry + values
Magnitude accumulate(Output sum, double carry, Input values);

}  // namespace shoal::kernels
