#pragma once

#include <cstdint>
#include <string_view>

#include "shoal/data_type.h"

namespace shoal {

/// A node's ranks are combined in rank order, and then the nodes in theirs. 16-bit floats are
/// combined in float32, and rounded once after each of the two stages.
/// NaN propagates through every operation. Integers wrap, except in avg, which is the exact mean
/// rounded towards zero. On booleans sum and max are "or", and product and min are "and".
enum class ReduceOp : std::uint8_t {
  sum,
  avg,
  product,
  min,
  max,
  bit_and,
  bit_or,
  bit_xor,
  premul_sum,
};

std::string_view name_of(ReduceOp op);

/// Whether `op` has a meaning for `type`.
bool is_defined(ReduceOp op, DataType type);

struct Reduction {
  Reduction(ReduceOp op = ReduceOp::sum) : op(op) {}

  /// Each rank's input is multiplied by that rank's own factor, and the products are summed.
  static Reduction premul_sum(double factor) {
    Reduction reduction(ReduceOp::premul_sum);
    reduction.factor = factor;
    return reduction;
  }

  ReduceOp op;
  double factor = 1;
};

}  // namespace shoal
