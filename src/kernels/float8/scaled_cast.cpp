#include "kernels/float8/scaled_cast.h"

#include <algorithm>

#include "base/numbers.h"
#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/float8/scaled_cast.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/float8/float8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// The processor's own prefetching stops at the end of each page.
constexpr std::size_t bytes_ahead = 4 * kib;
// A cast often finds its values in the cache, and has time to fetch those to be measured next.
constexpr std::size_t elements_ahead = 16 * kib;

// Calls `visit(first, count, block)` for each run of elements in one row and one block. If blocks
// are one column wide, a run goes on to the end of its row, with the next block for each element.
template <class Visit>
HWY_INLINE void for_each_run(const GridPart& part, const Visit& visit) {
  const Grid grid = part.grid;
  const std::size_t blocks_across = divide_up(grid.columns, grid.block_columns);
  const std::size_t width = grid.block_columns == 1 ? grid.columns : grid.block_columns;
  for (std::size_t at = part.first; at < part.last;) {
    const std::size_t column = at % grid.columns;
    const std::size_t row_end = std::min(at - column + grid.columns, part.last);
    std::size_t block =
        at / grid.columns / grid.block_rows * blocks_across + column / grid.block_columns;
    for (std::size_t room = width - column % width; at < row_end; room = width) {
      const std::size_t count = std::min(room, row_end - at);
      visit(at, count, block++);
      at += count;
    }
  }
}

template <class Format>
HWY_FLATTEN HWY_NOINLINE void raise(const GridPart& part, const std::byte* values, float* amaxes) {
  const bool by_column = part.grid.block_columns == 1;
  for_each_run(part, [=](std::size_t first, std::size_t count, std::size_t block) {
    const std::byte* run = values + first * Format::size;
    const auto magnitudes = [=](Stretch stretch) {
      hwy::Prefetch(run + stretch.at * Format::size + bytes_ahead);
      return magnitude_bits(stretch.load<Format>(run));
    };
    using Bits = Native<std::int32_t>;
    if (by_column) {
      return for_each_stretch(count, [=](Stretch stretch) {
        stretch.store<Bits>(hn::Max(stretch.load<Bits>(amaxes + block), magnitudes(stretch)),
                            amaxes + block);
      });
    }
    Ints largest = as_ints(floats(amaxes[block]));
    for_each_stretch(count,
                     [&](Stretch stretch) { largest = hn::Max(largest, magnitudes(stretch)); });
    amaxes[block] = largest_lane(largest);
  });
}

// Rounding to a code can take one of To's largest values up to the next power of two, which To
// lacks. Such a value comes back as To's largest.
template <class To>
HWY_INLINE Floats unscaled(Floats decoded, Floats scale) {
  constexpr bool is_half = std::is_same_v<To, Float16>;
  constexpr std::int32_t beyond = float8::power_bits(is_half ? 16 : 128);
  constexpr std::int32_t largest = beyond - (1 << (is_half ? 13 : To::size == 2 ? 16 : 0));
  const Floats values = decoded / scale;
  const Ints magnitude = magnitude_bits(values);
  const auto is_large = magnitude > ints(largest);
  if (hn::AllFalse(IntTag(), is_large)) return values;
  const auto has_overflowed = hn::And(hn::And(is_large, magnitude < ints(beyond + 1)),
                                      magnitude_bits(decoded) < ints(float8::infinity_bits));
  return as_floats(as_ints(values) - hn::IfThenElseZero(has_overflowed, magnitude - ints(largest)));
}

template <class From, class To>
HWY_FLATTEN HWY_NOINLINE void cast(const GridPart& part, float8::Format format, const float* scales,
                                   const std::byte* from, std::byte* to) {
  const bool by_column = part.grid.block_columns == 1;
  for_each_run(part, [=](std::size_t first, std::size_t count, std::size_t block) {
    const std::byte* source = from + first * From::size;
    std::byte* target = to + first * To::size;
    const float shared = scales[block];
    for_each_stretch(count, [=](Stretch stretch) {
      hwy::Prefetch(source + (stretch.at + elements_ahead) * From::size);
      const Floats scale = by_column ? stretch.load<Native<float>>(scales + block) : floats(shared);
      const auto loaded = stretch.load<From>(source);
      if constexpr (std::is_same_v<From, Codes>) {
        stretch.store<To>(unscaled<To>(decode(format, loaded), scale), target);
      } else if constexpr (std::is_same_v<To, Codes>) {
        stretch.store<To>(encode(format, loaded * scale), target);
      } else {
        stretch.store<To>(unscaled<To>(decode(format, encode(format, loaded * scale)), scale),
                          target);
      }
    });
  });
}

void raise_amaxes(const GridPart& part, Input values, float* amaxes) {
  with_format(values.type, [&]<class Format>(Format) { raise<Format>(part, values.data, amaxes); });
}

void scaled_cast(const GridPart& part, float8::Format format, const float* scales, Input from,
                 Output to) {
  const bool decodes = size_of(from.type) == 1;
  with_format(decodes ? to.type : from.type, [&]<class Wide>(Wide) {
    if (decodes) return cast<Codes, Wide>(part, format, scales, from.data, to.data);
    if (size_of(to.type) == 1) return cast<Wide, Codes>(part, format, scales, from.data, to.data);
    cast<Wide, Native<float>>(part, format, scales, from.data, to.data);
  });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(raise_amaxes);
HWY_EXPORT(scaled_cast);

void raise_amaxes(const GridPart& part, Input values, float* amaxes) {
  HWY_DYNAMIC_DISPATCH(raise_amaxes)(part, values, amaxes);
}

void scaled_cast(const GridPart& part, float8::Format format, const float* scales, Input from,
                 Output to) {
  HWY_DYNAMIC_DISPATCH(scaled_cast)(part, format, scales, from, to);
}

}  // namespace shoal::kernels
#endif
