#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/data_type.h"

namespace shoal {

enum class WireFormat : std::uint8_t {
  exact,
  bfloat16,
  float8,  ///< e4m3, with a float32 scale for every 256 elements.
};

constexpr std::string_view name_of(WireFormat format) {
  return format == WireFormat::exact    ? "exact"
         : format == WireFormat::float8 ? "float8"
                                        : "bfloat16";
}

/// Whether `format` changes how `type` travels.
constexpr bool narrows(WireFormat format, DataType type) {
  if (type == DataType::float32) return format != WireFormat::exact;
  return format == WireFormat::float8 && (type == DataType::float16 || type == DataType::bfloat16);
}

/// What a rank's rounding has lost in a series of reductions of one shape. Start it empty.
using Residuals = std::vector<std::uint16_t>;

/// How a call's data crosses between nodes. All ranks give the same, but for their own `residuals`,
/// and all get identical results. Data stays exact within a node, and in calls that are so short
/// that it travels with their check.
struct Wire {
  WireFormat format = WireFormat::exact;

  /// Error feedback for a reduction: what this call's rounding loses is added to the next call's.
  Residuals* residuals = nullptr;

  /// For an all_gather into an output that already is the same on all ranks, and apart from the
  /// input. Only the difference between the two is rounded, and every node adds it to the output.
  bool as_difference = false;
};

}  // namespace shoal
