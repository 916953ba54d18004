// Matrices of float32, bfloat16 or float16 to and from float8, with scales found on the way.

#pragma once

#include "base/parallel.h"
#include "kernels/float8/scaled_cast.h"

namespace shoal::kernels {

enum class ScaleRule : std::uint8_t {
  one,
  amax,          // The largest magnitude gets the largest code.
  power_of_two,  // That scale, rounded down.
  e8m0,          // OCP's MX. These scales are stored as bytes, and the others as float32.
};

// `to` has `type`, or else is float32 and gets what dequantize() would make of the codes.
// `scales` has one element for each block, or none if they are not wanted.
void quantize(Grid grid, ScaleRule rule, DataType type, Input from, Output to, Output scales,
              const ParallelFor& parallel_for);

void dequantize(Grid grid, Input codes, Input scales, Output to, const ParallelFor& parallel_for);

}  // namespace shoal::kernels
