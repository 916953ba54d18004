// Compact forms of float32, bfloat16 and float16 arrays that only Shoal reads.

#pragma once

#include <span>

#include "base/numbers.h"
#include "shoal/array.h"

namespace shoal::kernels {

// An 8-bit form is a series of blocks, each a float32 unit followed by this many codes, or fewer
// at the end. A value is its code times the unit, so zeroed memory is an array of zeros. A block
// with infinity or NaN in it unpacks as all NaN.
inline constexpr std::size_t packed_block = 256;

enum class Packing : std::uint8_t {
  bfloat16,
  float8,  // e4m3
  // These round stochastically. Their units are powers of two, so each value is a bfloat16, and
  // packing what was unpacked changes no value.
  first_moment,   // e4m3
  second_moment,  // Unsigned e5m3. Only zero unpacks as zero.
};

constexpr std::size_t packed_bytes(Packing packing, std::size_t count) {
  if (packing == Packing::bfloat16) return 2 * count;
  return count + divide_up(count, packed_block) * sizeof(float);
}

struct PackOptions {
  // An array of the values' type to subtract first.
  const std::byte* base = nullptr;
  // A bfloat16 for each value. It is added first, and replaced by what packing has lost. A block's
  // are dropped if one exceeds a quarter of its largest value: they are then left from a spike.
  std::uint16_t* residuals = nullptr;
  // For stochastic rounding, with the number of the first value.
  std::uint32_t seed = 0;
  std::size_t first_element = 0;
};

// `packed` may start where the values do, if it has room.
void pack(Packing packing, Input values, std::byte* packed, const PackOptions& options = {});

// output = (base + each of the packed arrays) / divisor, in float32 and in that order. `base` has
// the output's type, and may be null or the output itself.
void unpack(Packing packing, std::span<const std::byte* const> packed, Output output,
            const std::byte* base = nullptr, float divisor = 1);

}  // namespace shoal::kernels
