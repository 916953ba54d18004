#include "kernels/optim/packed_update.h"

#include <algorithm>
#include <array>

#include "kernels/float8/packing.h"

namespace shoal::kernels {

// The moments exist in float32 only a run at a time, in the first-level cache.
void update_packed(const UpdateSettings& settings, const UpdateArgs& args,
                   const PackedMoments& moments, std::size_t first, std::size_t last) {
  constexpr std::size_t run = 4 * packed_block;
  alignas(cache_line) std::array<float, run> means{};
  alignas(cache_line) std::array<float, run> squares{};
  const std::uint64_t seeds = moment_seeds(moments.seed, args.step);

  for (std::size_t at = first; at < last; at += run) {
    const std::size_t count = std::min(run, last - at);
    const Output mean = Output(means).slice(0, count);
    const Output square = Output(squares).slice(0, count);
    std::byte* packed_mean = moments.first + packed_bytes(Packing::first_moment, at);
    std::byte* packed_square = moments.second + packed_bytes(Packing::second_moment, at);
    unpack(Packing::first_moment, {&packed_mean, 1}, mean);
    unpack(Packing::second_moment, {&packed_square, 1}, square);

    UpdateArgs part = args.slice(at, count);
    part.first_moment = mean.data;
    part.second_moment = square.data;
    update(settings, part);
    for (std::size_t i = 0; i < run; ++i) {
      squares[i] = bounded_square(squares[i]);
      means[i] = bounded_mean(means[i]);
    }

    const auto rounding = [&](std::uint32_t bits) {
      return PackOptions{.seed = bits, .first_element = moments.first_element + at};
    };
    pack(Packing::first_moment, mean, packed_mean, rounding(seeds));
    pack(Packing::second_moment, square, packed_square, rounding(seeds >> 32));
  }
}

}  // namespace shoal::kernels
