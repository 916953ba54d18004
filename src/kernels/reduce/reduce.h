#pragma once

#include <cstddef>
#include <span>

#include "shoal/reduction.h"

namespace shoal::kernels {

struct ReduceArgs {
  DataType type;
  ReduceOp op;
  std::span<const std::byte* const> sources;
  std::span<const double> factors;  // One per source; read by premul_sum alone.
  std::span<std::byte* const> destinations;
  std::size_t count;
  double divisor =
      0;  // If set, the avg of floats divides by this and not by the number of sources.
};

// Combines `count` elements of one or more sources, first to last, and stores the result in every
// destination. A destination may be one of the sources, but may not partly overlap one. No
// alignment is needed. An element's result does not depend on its position or on the CPU.
// `op` must be defined for `type`.
void reduce(const ReduceArgs& args);

}  // namespace shoal::kernels
