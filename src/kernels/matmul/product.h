// Products of a packed matrix with the vectors of one or many tokens. Sums are in float32.
//
// The inputs are first put in the form that the weights' instructions take. For int8 that is 16-bit
// integers with a scale per token, whose error is far below the weights' own. For bfloat16 and
// float8 it is bfloat16, on CPUs with a bfloat16 dot product. Otherwise they stay float32.

#pragma once

#include "kernels/matmul/matrix.h"

namespace shoal::kernels {

// A view of memory that holds prepared inputs.
struct Inputs {
  static constexpr std::size_t largest_tile = 12;

  static constexpr std::size_t bytes_for(std::size_t tokens, std::size_t columns) {
    return (tokens + largest_tile) * (round_up(columns, block_columns) + 1) * sizeof(float);
  }

  std::byte* data;
  WeightType type;
  std::size_t tokens;
  std::size_t columns;
};

// Threads may prepare different tokens at once.
void prepare(const Inputs& inputs, std::size_t token, const float* values);

// Sets out[token * stride + row] for each row of `matrix`. `bias` may be null.
void multiply(const PackedMatrix& matrix, const Inputs& inputs, const float* bias, float* out,
              std::size_t stride);

}  // namespace shoal::kernels
