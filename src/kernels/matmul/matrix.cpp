// Inside a block, a *group* is 128 bytes:
//
//   float32    a column
//   float16    two columns, one after the other
//   bfloat16   two columns, with a row's two values side by side
//   8 bits     four columns, with a row's values side by side in the order 0, 2, 1, 3, so that
//              the low bytes and the high bytes of the 16-bit halves each make a pair
//
// The scales follow the last group.

#include "kernels/matmul/matrix.h"

#include "kernels/simd/targets.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matmul/matrix.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/float8/float8-inl.h"
#include "kernels/matmul/row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

using One = hn::CappedTag<float, 1>;

// A block's values, by column and then by row.
using Block = float[block_columns][strip_rows];

constexpr std::size_t scales_offset = strip_rows * block_columns;

HWY_INLINE std::size_t offset_in_block(WeightType type, std::size_t row, std::size_t column) {
  if (type == WeightType::bfloat16) return (column / 2 * strip_rows + row) * 4 + column % 2 * 2;
  if (weight_bytes(type) > 1) return (column * strip_rows + row) * weight_bytes(type);
  return (column / 4 * strip_rows + row) * 4 + column % 2 * 2 + column / 2 % 2;
}

HWY_INLINE std::byte* address_of(const PackedMatrix& matrix, std::size_t row, std::size_t column) {
  return matrix.block(row / strip_rows, column / block_columns) +
         offset_in_block(matrix.type, row % strip_rows, column % block_columns);
}

template <class Format>
void read_block(const StridedFloats& source, std::size_t first, std::size_t rows,
                std::size_t columns, Block& block) {
  std::byte turned[block_columns][strip_rows][Format::size] = {};
  const std::size_t step = source.column_stride * Format::size;
  for (std::size_t row = 0; row < rows; ++row) {
    const std::byte* from = source.data + (first + row * source.row_stride) * Format::size;
    for (std::size_t column = 0; column < columns; ++column) {
      std::memcpy(turned[column][row], from + column * step, Format::size);
    }
  }
  for (std::size_t column = 0; column < block_columns; ++column) {
    for (std::size_t row = 0; row < strip_rows; row += lanes) {
      hn::StoreU(Format::load(FloatTag(), turned[column][row]), FloatTag(), &block[column][row]);
    }
  }
}

// The least bfloat16 that is no smaller, and has a finite reciprocal.
HWY_INLINE Floats as_scale(Floats least) {
  const IntTag i32;
  const auto bits = hn::BitCast(i32, hn::Max(least, floats(0x1p-100f)));
  return as_floats(hn::And(hn::Add(bits, hn::Set(i32, 0xffff)), hn::Set(i32, ~0xffff)));
}

struct Int8Codes {
  static Floats scale(const Block&, std::size_t /*row*/, Floats largest) {
    return as_scale(hn::Div(largest, floats(127)));
  }

  static HWY_INLINE Ints encode(Floats v) { return hn::And(hn::NearestInt(v), ints(0xff)); }
};

struct Float8Codes {
  // Doubling a scale leaves the errors as they were, but within an octave they vary, and the best
  // of several scales has little more than half the squared error of the first.
  static Floats scale(const Block& block, std::size_t row, Floats largest) {
    constexpr int tries = 16;
    const FloatTag d;
    auto best = hn::Zero(d);
    auto least_error = hn::Set(d, std::numeric_limits<float>::infinity());
    for (int attempt = 0; attempt < tries; ++attempt) {
      const float top = 448 * tries / static_cast<float>(tries + attempt);
      const auto scale = as_scale(hn::Div(largest, hn::Set(d, top)));
      const auto inverse = hn::Div(hn::Set(d, 1), scale);
      auto error = hn::Zero(d);
      for (const auto& column : block) {
        const auto v = hn::Mul(hn::LoadU(d, column + row), inverse);
        const auto miss = hn::Sub(v, with_three_bits(v));
        error = hn::Add(error, hn::Mul(miss, miss));
      }
      error = hn::Div(error, hn::Set(d, top * top));
      best = hn::IfThenElse(hn::Lt(error, least_error), scale, best);
      least_error = hn::Min(error, least_error);
    }
    return best;
  }

  // Values under a 14,000th of their block's largest become zero. Products then widen a code by
  // moving its bits, which would turn a subnormal code into a subnormal float.
  static HWY_INLINE Ints encode(Floats v) {
    const FloatTag d;
    const auto normal = hn::IfThenZeroElse(hn::Lt(hn::Abs(v), hn::Set(d, 0x1p-6f)), v);
    return encode_finite(float8::e4m3fn, normal);
  }

 private:
  static HWY_INLINE Floats with_three_bits(Floats v) {
    constexpr int dropped = 23 - 3;
    const auto rounded = round_at<dropped>(IntTag(), as_ints(v));
    return as_floats(hn::And(rounded, ints(-(1 << dropped))));
  }
};

template <class Codes>
bool quantize(const Block& block, std::byte* to) {
  const FloatTag d;
  for (std::size_t row = 0; row < strip_rows; row += lanes) {
    auto largest = hn::Zero(d);
    for (const auto& column : block) {
      const auto v = hn::LoadU(d, column + row);
      if (!hn::AllTrue(d, hn::IsFinite(v))) return false;
      largest = hn::Max(largest, hn::Abs(v));
    }
    const auto scale = Codes::scale(block, row, largest);
    const auto inverse = hn::Div(hn::Set(d, 1), scale);
    BFloat16::store(d, scale, to + scales_offset + row * BFloat16::size);
    for (std::size_t column = 0; column < block_columns; column += 4) {
      auto word = hn::Zero(IntTag());
      for (const std::size_t next : {3, 1, 2, 0}) {
        const auto code = Codes::encode(hn::Mul(hn::LoadU(d, &block[column + next][row]), inverse));
        word = hn::Or(hn::ShiftLeft<8>(word), code);
      }
      store_bits(IntTag(), word, to + offset_in_block(WeightType::int8, row, column));
    }
  }
  return true;
}

bool write_block(const Block& block, WeightType type, std::byte* to) {
  if (type == WeightType::int8) return quantize<Int8Codes>(block, to);
  if (type == WeightType::float8) return quantize<Float8Codes>(block, to);
  const FloatTag d;
  for (std::size_t column = 0; column < block_columns; ++column) {
    for (std::size_t row = 0; row < strip_rows; row += lanes) {
      const auto v = hn::LoadU(d, &block[column][row]);
      std::byte* at = to + offset_in_block(type, row, column);
      if (type == WeightType::float32) {
        store_bits(d, v, at);
      } else if (type == WeightType::float16) {
        Float16::store(d, v, at);
      } else if (column % 2 == 0) {
        BFloat16::store_dealt(d, v, hn::LoadU(d, &block[column + 1][row]), at);
      }
    }
  }
  return true;
}

bool pack(const PackedMatrix& matrix, const StridedFloats& source) {
  const auto read = source.type == DataType::float32   ? read_block<Native<float>>
                    : source.type == DataType::float16 ? read_block<Float16>
                                                       : read_block<BFloat16>;
  for (std::size_t row = 0; row < matrix.rows; row += strip_rows) {
    for (std::size_t column = 0; column < matrix.columns; column += block_columns) {
      alignas(cache_line) Block block;
      read(source, row * source.row_stride + column * source.column_stride,
           std::min(strip_rows, matrix.rows - row),
           std::min(block_columns, matrix.columns - column), block);
      if (!write_block(block, matrix.type, address_of(matrix, row, column))) return false;
    }
  }
  return true;
}

HWY_INLINE float value_at(const PackedMatrix& matrix, std::size_t row, std::size_t column) {
  const std::byte* at = address_of(matrix, row, column);
  if (matrix.type == WeightType::float32) return hn::GetLane(load_bits(One(), at));
  if (matrix.type == WeightType::float16) return hn::GetLane(Float16::load(One(), at));
  if (matrix.type == WeightType::bfloat16) return hn::GetLane(BFloat16::load(One(), at));
  const std::byte* scales = matrix.block(row / strip_rows, column / block_columns) + scales_offset;
  const float scale = hn::GetLane(BFloat16::load(One(), scales + row % strip_rows * 2));
  if (matrix.type == WeightType::int8) {
    return scale * static_cast<float>(static_cast<std::int8_t>(*at));
  }
  return scale * float8::decode(float8::e4m3fn, static_cast<std::uint8_t>(*at));
}

void read_row(const PackedMatrix& matrix, std::size_t row, float* values) {
  for (std::size_t column = 0; column < matrix.columns; ++column) {
    values[column] = value_at(matrix, row, column);
  }
}

// Narrows `count` values and stores each at `address(index)`.
template <class Format, class Address>
HWY_INLINE void scatter(const float* values, std::size_t count, const Address& address) {
  constexpr std::size_t run = 32;
  for (std::size_t first = 0; first < count; first += run) {
    const std::size_t length = std::min(run, count - first);
    float wide[run] = {};
    std::byte narrow[run][Format::size];
    std::copy_n(values + first, length, wide);
    for (std::size_t at = 0; at < run; at += lanes) {
      Format::store(FloatTag(), hn::LoadU(FloatTag(), wide + at), narrow[at]);
    }
    for (std::size_t at = 0; at < length; ++at) {
      std::memcpy(address(first + at), narrow[at], Format::size);
    }
  }
}

template <class Address>
HWY_INLINE void scatter(WeightType type, const float* values, std::size_t count,
                        const Address& address) {
  if (type == WeightType::float32) return scatter<Native<float>>(values, count, address);
  if (type == WeightType::float16) return scatter<Float16>(values, count, address);
  if (type == WeightType::bfloat16) return scatter<BFloat16>(values, count, address);
}

void write_row(const PackedMatrix& matrix, std::size_t row, const float* values) {
  scatter(matrix.type, values, matrix.columns,
          [matrix, row](std::size_t column) HWY_ATTR { return address_of(matrix, row, column); });
}

void write_column(const PackedMatrix& matrix, std::size_t column, const float* values) {
  scatter(matrix.type, values, matrix.rows,
          [matrix, column](std::size_t row) HWY_ATTR { return address_of(matrix, row, column); });
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(pack);
HWY_EXPORT(read_row);
HWY_EXPORT(write_row);
HWY_EXPORT(write_column);

bool pack(const PackedMatrix& matrix, const StridedFloats& source) {
  return HWY_DYNAMIC_DISPATCH(pack)(matrix, source);
}

void read_row(const PackedMatrix& matrix, std::size_t row, float* values) {
  HWY_DYNAMIC_DISPATCH(read_row)(matrix, row, values);
}

void write_row(const PackedMatrix& matrix, std::size_t row, const float* values) {
  HWY_DYNAMIC_DISPATCH(write_row)(matrix, row, values);
}

void write_column(const PackedMatrix& matrix, std::size_t column, const float* values) {
  HWY_DYNAMIC_DISPATCH(write_column)(matrix, column, values);
}

}  // namespace shoal::kernels
#endif
