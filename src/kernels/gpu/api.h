// The GPU's kernels. Pointers are to the device's memory. A call queues its work and returns, and
// its results do not depend on the order in which the device runs its threads.

#pragma once

#include <cstdint>
#include <span>

#include "kernels/optim/packed_update.h"

namespace shoal::gpu {

struct Queue {
  int device;
  void* stream;
};

// Arrays are float32, bfloat16 or float16, at any multiple of their element's size.

inline constexpr std::size_t measure_chunk = 32 * kib;
inline constexpr std::size_t measure_bytes_for_a_chunk = 16;

// In bytes.
inline std::size_t room_to_measure(std::span<const Input> arrays) {
  std::size_t chunks = 0;
  for (const Input& array : arrays) chunks += divide_up(array.count, measure_chunk);
  return chunks * measure_bytes_for_a_chunk;
}

// kernels::measure() for each array. `results` gets all the sums of squares, and then all the
// largest magnitudes, where NaN is the largest of all.
void measure(Queue queue, std::span<const Input> arrays, std::byte* room, double* results);

// As in kernels::UpdateArgs and kernels::PackedMoments.
struct AdamTensor {
  Output weights;
  Input gradient;
  std::byte* master;
  std::byte* first_moment;
  std::byte* second_moment;
  std::int64_t step;
  std::uint64_t seed;
  std::size_t first_element;
};

struct AdamStep {
  kernels::UpdateSettings settings;  // Without amsgrad.
  bool moments_are_packed;
  const double* gradient_factor;
  const float* skip;  // Not zero to change nothing.
};

// kernels::update() or kernels::update_packed() for each tensor.
void adam(Queue queue, const AdamStep& step, std::span<const AdamTensor> tensors);

struct Matrix {
  const std::byte* data;
  DataType type;
  std::size_t rows;
  std::size_t columns;
  std::size_t row_stride;  // In elements.
};

// A dense matrix of codes, unless `codes` is null, with one scale or one for each of its own rows.
// Those are the layouts that the tensor cores take.
struct Cast {
  std::uint8_t* codes;
  bool by_rows;
  // Known amaxes must be no less than the matrix's. Otherwise they are written. Two casts that each
  // have one scale must have the same amax.
  bool knows_amaxes;
  float* amaxes;
  float* scales;
  float* reciprocals;
};

struct CastRule {
  DataType type;  // float8_e4m3fn or float8_e5m2
  bool power_of_two;
};

// kernels::quantize() to a matrix of the same shape and to its transpose. It reads the matrix
// twice, or once if all amaxes are known or the only cast is a straight one by rows.
void cast(Queue queue, const Matrix& matrix, CastRule rule, const Cast& straight,
          const Cast& transposed);

}  // namespace shoal::gpu
