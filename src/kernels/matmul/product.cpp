// A *tile* is a strip times a few tokens, whose sums fit in registers; its *height* is their
// number. A *word* is the 32 bits of input that one instruction takes: a float, or a pair of 16-bit
// values. Prepared inputs are words, ordered by tile, block, token and column, and then a scale per
// token.

#include "kernels/matmul/product.h"

#include "kernels/simd/targets.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul/product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/matmul/dot-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

constexpr std::size_t word_bytes = 4;
constexpr std::size_t group_bytes = strip_rows * word_bytes;

// How far a lone tile reads ahead. The processor's own prefetching stops at the end of each page.
constexpr std::size_t ahead = 4 * kib;
// The inputs that are multiplied by every strip before the next are touched, and so stay in L2.
constexpr std::size_t pass_bytes = 384 * kib;

// AVX-512 has registers for 24 sums, and the others for 12.
template <std::size_t... Heights>
struct HeightList {};
using Heights =
    std::conditional_t<lanes == 16, HeightList<1, 2, 4, 8, Inputs::largest_tile>,
                       std::conditional_t<lanes == 1, HeightList<1>, HeightList<1, 4, 6>>>;

// The least height that covers the tokens with the fewest tiles.
template <std::size_t... All>
HWY_INLINE std::size_t height_for(std::size_t tokens, HeightList<All...>) {
  const std::size_t needed = divide_up(tokens, divide_up(tokens, std::max({All...})));
  return std::min({(All >= needed ? All : Inputs::largest_tile)...});
}

// Each kind of weights has
//
//   Dot                             the instruction that multiplies them
//   steps                           the words of input that a group takes
//   operand(group, row, step)       the weights to multiply by that word, from `row` on

template <class Format, WeightType Type>
struct PlainWeights {
  using Dot = FloatDot;
  static constexpr WeightType type = Type;
  static constexpr std::size_t steps = word_bytes / Format::size;

  static HWY_INLINE Floats operand(const std::byte* group, std::size_t row, std::size_t step) {
    return Format::load(FloatTag(), group + (step * strip_rows + row) * Format::size);
  }
};

template <class Instruction>
struct BFloat16Weights {
  using Dot = Instruction;
  static constexpr WeightType type = WeightType::bfloat16;
  static constexpr std::size_t steps = 1;

  static HWY_INLINE Ints operand(const std::byte* group, std::size_t row, std::size_t) {
    return load_bits(IntTag(), group + row * word_bytes);
  }
};

// The high bytes of the halves of each word, or for step 0 the low bytes moved up.
HWY_INLINE Ints bytes_on_top(const std::byte* group, std::size_t row, std::size_t step) {
  const auto words = load_bits(IntTag(), group + row * word_bytes);
  return step == 0 ? hn::ShiftLeft<8>(words) : words;
}

// A normal e4m3 code with its exponent in the low bits of a bfloat16's is 2^-120 of its value.
// The inputs make up for most of that, so that no product underflows, and their scale for the rest.
constexpr float float8_input_factor = 0x1p64f;
constexpr float float8_input_scale = 0x1p56f;

template <class Instruction>
struct Float8Weights {
  using Dot = Instruction;
  static constexpr WeightType type = WeightType::float8;
  static constexpr std::size_t steps = 2;

  static HWY_INLINE Ints operand(const std::byte* group, std::size_t row, std::size_t step) {
    const auto mask = ints(static_cast<std::int32_t>(0x87f087f0));
    return hn::And(shift_halves_right<4>(bytes_on_top(group, row, step)), mask);
  }
};

template <class Instruction>
struct Int8Weights {
  using Dot = Instruction;
  static constexpr WeightType type = WeightType::int8;
  static constexpr std::size_t steps = 2;

  static HWY_INLINE Ints operand(const std::byte* group, std::size_t row, std::size_t step) {
    return shift_halves_right<8>(bytes_on_top(group, row, step));
  }
};

// Pairs of bfloat16 as floats, for CPUs that cannot multiply the pairs.
template <class Paired>
struct Unpaired {
  using Dot = FloatDot;
  static constexpr WeightType type = Paired::type;
  static constexpr std::size_t steps = 2 * Paired::steps;

  static HWY_INLINE Floats operand(const std::byte* group, std::size_t row, std::size_t step) {
    const auto pairs = Paired::operand(group, row, step / 2);
    return as_floats(step % 2 == 0 ? hn::ShiftLeft<16>(pairs) : hn::And(pairs, ints(~0xffff)));
  }
};

struct Tile {
  const std::byte* weights;
  std::size_t blocks;
  const std::byte* words;
  // What to prefetch, and how far to move on for each group.
  const std::byte* soon;
  std::size_t pace;
};

// By token and row.
using Sums = float[Inputs::largest_tile][strip_rows];

template <class Weights, std::size_t Height>
HWY_NOINLINE void run_tile(const Tile& tile, Sums& totals) {
  using Dot = typename Weights::Dot;
  constexpr bool is_scaled = weight_bytes(Weights::type) == 1;
  constexpr std::size_t groups = block_columns * weight_bytes(Weights::type) / word_bytes;
  constexpr std::size_t token_bytes = groups * Weights::steps * word_bytes;
  constexpr std::size_t vectors = Height == 1 && lanes > 1 ? strip_rows / lanes : 2;
  const FloatTag d;

  for (std::size_t first = 0; first < strip_rows; first += vectors * lanes) {
    const std::byte* group = tile.weights;
    const std::byte* words = tile.words;
    const std::byte* soon = tile.soon;
    const std::size_t pace = tile.pace;
    hn::Vec<typename Dot::Sum> sums[Height * vectors];
    const auto total_of = [&](std::size_t sum) {
      return &totals[sum / vectors][first + sum % vectors * lanes];
    };
#pragma GCC unroll 24
    for (std::size_t sum = 0; sum < Height * vectors; ++sum) {
      sums[sum] = hn::Zero(typename Dot::Sum());
      if constexpr (is_scaled) hn::Store(hn::Zero(d), d, total_of(sum));
    }

    for (std::size_t block = tile.blocks; block > 0; --block) {
#pragma GCC unroll 1
      for (std::size_t count = groups; count > 0; --count) {
        hwy::Prefetch(soon);
        hwy::Prefetch(soon + cache_line);
#pragma GCC unroll 4
        for (std::size_t step = 0; step < Weights::steps; ++step) {
          hn::Vec<typename Dot::Operand> weights[vectors];
#pragma GCC unroll 8
          for (std::size_t vector = 0; vector < vectors; ++vector) {
            weights[vector] = Weights::operand(group, first + vector * lanes, step);
          }
#pragma GCC unroll 24
          for (std::size_t sum = 0; sum < Height * vectors; ++sum) {
            const std::byte* word = words + sum / vectors * token_bytes + step * word_bytes;
            sums[sum] = Dot::add(sums[sum], weights[sum % vectors],
                                 broadcast(typename Dot::Operand(), word));
          }
        }
        group += group_bytes;
        words += Weights::steps * word_bytes;
        soon += pace;
      }
      words += (Height - 1) * token_bytes;

      if constexpr (is_scaled) {
        hwy::Prefetch(soon);
#pragma GCC unroll 24
        for (std::size_t sum = 0; sum < Height * vectors; ++sum) {
          const auto scale = BFloat16::load(d, group + (first + sum % vectors * lanes) * 2);
          const auto total = hn::MulAdd(to_floats(sums[sum]), scale, hn::Load(d, total_of(sum)));
          hn::Store(total, d, total_of(sum));
          sums[sum] = hn::Zero(typename Dot::Sum());
        }
        group += group_bytes / 2;
        soon += pace / 2;
      }
    }

    if constexpr (!is_scaled) {
#pragma GCC unroll 24
      for (std::size_t sum = 0; sum < Height * vectors; ++sum) {
        hn::Store(sums[sum], d, total_of(sum));
      }
    }
  }
}

using TileFunction = void (*)(const Tile&, Sums&);

template <class Weights, std::size_t... All>
TileFunction tile_of(std::size_t height, HeightList<All...>) {
  TileFunction found = nullptr;
  ((found = All == height ? run_tile<Weights, All> : found), ...);
  return found;
}

TileFunction tile_for(WeightType type, std::size_t height) {
#if SHOAL_HAS_WIDE_DOTS
  if (type == WeightType::bfloat16 && BFloat16Dot::is_supported()) {
    return tile_of<BFloat16Weights<BFloat16Dot>>(height, Heights());
  }
  if (type == WeightType::float8 && BFloat16Dot::is_supported()) {
    return tile_of<Float8Weights<BFloat16Dot>>(height, Heights());
  }
  if (type == WeightType::int8 && FusedInt16Dot::is_supported()) {
    return tile_of<Int8Weights<FusedInt16Dot>>(height, Heights());
  }
#endif
  switch (type) {
    case WeightType::float32:
      return tile_of<PlainWeights<Native<float>, WeightType::float32>>(height, Heights());
    case WeightType::float16:
      return tile_of<PlainWeights<Float16, WeightType::float16>>(height, Heights());
    case WeightType::bfloat16:
      return tile_of<Unpaired<BFloat16Weights<void>>>(height, Heights());
    case WeightType::float8:
      return tile_of<Unpaired<Float8Weights<void>>>(height, Heights());
    default:
      return tile_of<Int8Weights<Int16Dot>>(height, Heights());
  }
}

// Where prepared inputs lie.
struct Layout {
  explicit Layout(const Inputs& inputs)
      : height(height_for(inputs.tokens, Heights())),
        tiles(divide_up(inputs.tokens, height)),
        blocks(divide_up(inputs.columns, block_columns)),
        value_bytes(takes_pairs(inputs.type) ? 2 : 4),
        tile_bytes(blocks * height * block_columns * value_bytes),
        scales(reinterpret_cast<float*>(inputs.data + tiles * tile_bytes)) {}

  static bool takes_pairs(WeightType type) {
    if (type == WeightType::int8) return true;
    return (type == WeightType::bfloat16 || type == WeightType::float8) &&
           BFloat16Dot::is_supported();
  }

  std::size_t height;
  std::size_t tiles;
  std::size_t blocks;
  std::size_t value_bytes;
  std::size_t tile_bytes;
  float* scales;
};

// NaN if any value is not finite.
float largest_of(const float* values, std::size_t count) {
  const FloatTag d;
  auto largest = hn::Zero(d);
  auto poison = hn::Zero(d);
  for (std::size_t at = 0; at < count; at += lanes) {
    const auto v = load_up_to(values + at, count - at);
    largest = hn::Max(largest, hn::Abs(v));
    poison = hn::MulAdd(v, hn::Zero(d), poison);
  }
  return hn::GetLane(hn::MaxOfLanes(d, largest)) + hn::GetLane(hn::SumOfLanes(d, poison));
}

void prepare(const Inputs& inputs, std::size_t token, const float* values) {
  const Layout layout(inputs);
  float factor = 1;
  float scale = 1;
  if (inputs.type == WeightType::float8) {
    factor = float8_input_factor;
    scale = float8_input_scale;
  } else if (inputs.type == WeightType::int8) {
    scale = std::max(largest_of(values, inputs.columns), 0x1p-100f) / 32767;
    factor = 1 / scale;
  }
  layout.scales[token] = scale;

  const FloatTag d;
  const hn::Rebind<std::int16_t, FloatTag> i16;
  const std::size_t token_bytes = block_columns * layout.value_bytes;
  const std::size_t place = token % layout.height;
  const std::size_t spare = token + 1 == inputs.tokens ? layout.height - place - 1 : 0;
  std::byte* to = inputs.data + token / layout.height * layout.tile_bytes + place * token_bytes;
  for (std::size_t first = 0; first < inputs.columns; first += block_columns) {
    for (std::size_t at = 0; at < block_columns; at += lanes) {
      const std::size_t column = std::min(first + at, inputs.columns);
      const auto v =
          hn::Mul(load_up_to(values + column, inputs.columns - column), hn::Set(d, factor));
      if (layout.value_bytes == 4) {
        store_bits(d, v, to + at * 4);
      } else if (inputs.type == WeightType::int8) {
        store_bits(i16, hn::DemoteTo(i16, hn::NearestInt(v)), to + at * 2);
      } else {
        BFloat16::store(d, v, to + at * 2);
      }
    }
    // The last tile's unused places could otherwise hold subnormals, which are slow.
    if (spare > 0) std::memset(to + token_bytes, 0, spare * token_bytes);
    to += layout.height * token_bytes;
  }
}

HWY_INLINE void finish(const float* sums, float scale, const float* bias, std::size_t rows,
                       float* out) {
  for (std::size_t row = 0; row < rows; row += lanes) {
    auto v = hn::Mul(hn::Load(FloatTag(), sums + row), floats(scale));
    if (bias != nullptr) v = hn::Add(v, load_up_to(bias + row, rows - row));
    store_up_to(v, out + row, rows - row);
  }
}

void multiply(const PackedMatrix& matrix, const Inputs& inputs, const float* bias, float* out,
              std::size_t stride) {
  const Layout layout(inputs);
  const TileFunction run = tile_for(matrix.type, layout.height);
  const std::size_t most_tiles = std::max<std::size_t>(pass_bytes / layout.tile_bytes, 4);
  const std::size_t tiles = divide_up(layout.tiles, divide_up(layout.tiles, most_tiles));
  // A strip's tiles share the work of fetching the next strip.
  const std::size_t pace = divide_up(group_bytes, tiles);
  const std::size_t share = layout.blocks * block_bytes(matrix.type) / tiles;
  const std::size_t lead = tiles == 1 ? ahead : matrix.strip_bytes;

  for (std::size_t first = 0; first < layout.tiles; first += tiles) {
    for (std::size_t row = 0; row < matrix.rows; row += strip_rows) {
      const std::byte* strip = matrix.block(row / strip_rows, 0);
      for (std::size_t tile = first; tile < std::min(first + tiles, layout.tiles); ++tile) {
        alignas(cache_line) Sums sums;
        run({strip, layout.blocks, inputs.data + tile * layout.tile_bytes,
             strip + lead + (tile - first) * share, pace},
            sums);
        const std::size_t start = tile * layout.height;
        const std::size_t end = std::min(start + layout.height, inputs.tokens);
        for (std::size_t token = start; token < end; ++token) {
          finish(sums[token - start], layout.scales[token], bias != nullptr ? bias + row : nullptr,
                 std::min(strip_rows, matrix.rows - row), out + token * stride + row);
        }
      }
    }
  }
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(prepare);
HWY_EXPORT(multiply);

void prepare(const Inputs& inputs, std::size_t token, const float* values) {
  HWY_DYNAMIC_DISPATCH(prepare)(inputs, token, values);
}

void multiply(const PackedMatrix& matrix, const Inputs& inputs, const float* bias, float* out,
              std::size_t stride) {
  HWY_DYNAMIC_DISPATCH(multiply)(matrix, inputs, bias, out, stride);
}

}  // namespace shoal::kernels
#endif
