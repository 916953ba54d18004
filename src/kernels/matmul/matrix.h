// Weight matrices, in the one layout that serves both a single token and a long prompt.
//
// A *strip* is 32 rows, and a *block* is 32 columns of a strip. A strip's blocks follow each other
// in memory. Inside a block, vector lanes run along the rows: a product multiplies them by one
// broadcast input at a time, so it needs no sum across lanes and reads memory in order. Rows and
// columns are padded with zeros. Each row of an 8-bit block has a bfloat16 scale.

#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"
#include "shoal/data_type.h"

namespace shoal::kernels {

enum class WeightType : std::uint8_t { float32, bfloat16, float16, float8, int8 };

inline constexpr std::size_t strip_rows = 32;
inline constexpr std::size_t block_columns = 32;

constexpr std::size_t weight_bytes(WeightType type) {
  return type == WeightType::float32 ? 4 : type <= WeightType::float16 ? 2 : 1;
}

constexpr std::size_t block_bytes(WeightType type) {
  return strip_rows * (block_columns * weight_bytes(type) + (weight_bytes(type) == 1 ? 2 : 0));
}

// A view. It owns nothing.
struct PackedMatrix {
  PackedMatrix() = default;
  PackedMatrix(std::byte* data, WeightType type, std::size_t rows, std::size_t columns)
      : data(data), type(type), rows(rows), columns(columns) {
    strip_bytes = blocks() * block_bytes(type);
  }

  [[nodiscard]] std::size_t strips() const { return divide_up(rows, strip_rows); }
  [[nodiscard]] std::size_t blocks() const { return divide_up(columns, block_columns); }
  [[nodiscard]] std::size_t bytes() const { return strips() * strip_bytes; }

  [[nodiscard]] std::byte* block(std::size_t strip, std::size_t index) const {
    return data + strip * strip_bytes + index * block_bytes(type);
  }

  // `first` must start a strip.
  [[nodiscard]] PackedMatrix rows_between(std::size_t first, std::size_t last) const {
    PackedMatrix part = *this;
    part.data = block(first / strip_rows, 0);
    part.rows = last - first;
    return part;
  }

  // `first` must start a block.
  [[nodiscard]] PackedMatrix columns_between(std::size_t first, std::size_t last) const {
    PackedMatrix part = *this;
    part.data = block(0, first / block_columns);
    part.columns = last - first;
    return part;
  }

  std::byte* data = nullptr;
  WeightType type = WeightType::float32;
  std::size_t rows = 0;
  std::size_t columns = 0;
  std::size_t strip_bytes = 0;
};

// Floats of 16 or 32 bits. The strides count elements.
struct StridedFloats {
  const std::byte* data;
  DataType type;
  std::size_t row_stride;
  std::size_t column_stride;
};

// Returns false if 8-bit weights were asked for and a value is not finite.
[[nodiscard]] bool pack(const PackedMatrix& matrix, const StridedFloats& source);

void read_row(const PackedMatrix& matrix, std::size_t row, float* values);

// These two are not for 8-bit weights.
void write_row(const PackedMatrix& matrix, std::size_t row, const float* values);
void write_column(const PackedMatrix& matrix, std::size_t column, const float* values);

}  // namespace shoal::kernels
