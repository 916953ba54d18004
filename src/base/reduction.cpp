#include "shoal/reduction.h"

#include <array>
#include <utility>

namespace shoal {

std::string_view name_of(ReduceOp op) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"sum", "avg", "product", "min", "max", "bit_and", "bit_or", "bit_xor", "premul_sum"});
  static_assert(names.size() == static_cast<std::size_t>(ReduceOp::premul_sum) + 1);
  return names.at(std::to_underlying(op));
}

bool is_defined(ReduceOp op, DataType type) {
  const bool bitwise = op == ReduceOp::bit_and || op == ReduceOp::bit_or || op == ReduceOp::bit_xor;
  if (type == DataType::boolean) return op != ReduceOp::avg && op != ReduceOp::premul_sum;
  if (type <= DataType::int64) return op != ReduceOp::premul_sum;
  if (type <= DataType::float64) return !bitwise;
  if (type <= DataType::complex128) return !bitwise && op != ReduceOp::min && op != ReduceOp::max;
  return false;
}

}  // namespace shoal
