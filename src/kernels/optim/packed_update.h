#pragma once

#include <algorithm>

#include "base/numbers.h"
#include "kernels/optim/update.h"

namespace shoal::kernels {

// Adam's moments as Packing::first_moment and Packing::second_moment. Their rounding is a function
// of `seed`, the step and each element's number, which counts from `first_element`.
struct PackedMoments {
  std::byte* first;
  std::byte* second;
  std::uint64_t seed;
  std::size_t first_element;
};

// The first moment's seed is in the low 32 bits, and the second's in the high.
constexpr std::uint64_t moment_seeds(std::uint64_t seed, std::int64_t step) {
  return scramble(scramble(seed) + step);
}

// A finite gradient's square may overflow, and infinity would turn its whole block into NaN.
constexpr float bounded_square(float square) {
  return std::min(square, 0x1p120f);
}

// The mean is held to that square's root, so that the next steps stay small.
constexpr float bounded_mean(float mean) {
  return std::min(std::max(mean, -0x1p60f), 0x1p60f);
}

// update() with `moments` in place of those in `args`, for the elements from `first` up to `last`.
// `first` starts a block.
void update_packed(const UpdateSettings& settings, const UpdateArgs& args,
                   const PackedMoments& moments, std::size_t first, std::size_t last);

}  // namespace shoal::kernels
