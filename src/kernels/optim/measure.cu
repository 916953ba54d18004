// Each block measures one chunk, and then one block for each array adds up its chunks. Sums are in
// double and in a fixed order.

#include "kernels/gpu/batch.cuh"

#include <vector>

namespace shoal::gpu {
namespace {

struct NumberedArray {
  Input values;
  std::size_t number;
};

using Arrays = Batch<NumberedArray, measure_chunk>;

struct Partial {
  SHOAL_DEVICE void add(const Partial& other) {
    squares += other.squares;
    largest = larger(largest, other.largest);
  }

  double squares;
  std::int32_t largest;  // As magnitude_bits() gives it.
};
static_assert(sizeof(Partial) == measure_bytes_for_a_chunk);

struct MeasureArguments {
  Arrays arrays;
  Partial* partials;
  double* squares;
  double* largest;
};

// The first thread gets it.
SHOAL_DEVICE Partial total_of_block(Partial own) {
  __shared__ Partial partials[block_threads];
  partials[threadIdx.x] = own;
  for (unsigned half = block_threads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x >= half) continue;
    own.add(partials[threadIdx.x + half]);
    partials[threadIdx.x] = own;
  }
  return own;
}

template <class Format>
SHOAL_DEVICE Partial share_of(const std::byte* data, std::size_t first, int count) {
  using Bits = typename Format::Bits;
  constexpr int length = 16 / sizeof(Bits);
  constexpr int in_flight = 4;
  constexpr int stride = block_threads * length;
  Partial own{};
  for (int start = 0; start < count; start += in_flight * stride) {
    Run<Bits, length> loaded[in_flight];
    const bool is_whole = is_aligned<Bits, length>(data) && count - start >= in_flight * stride;
    with_access(is_whole, [&](auto access) {
#pragma unroll
      for (int r = 0; r < in_flight; ++r) {
        const int at = start + r * stride + threadIdx.x * length;
        access.load(loaded[r], data, first + at, count - at);
      }
    });
#pragma unroll
    for (int i = 0; i < in_flight * length; ++i) {
      const float value = Format::widen(loaded[i / length].get(i % length));
      own = {fma(double{value}, double{value}, own.squares),
             larger(own.largest, magnitude_bits(value))};
    }
  }
  return own;
}

__global__ void __launch_bounds__(block_threads) measure_chunks(const MeasureArguments arguments) {
  const int index = arguments.arrays.index();
  const Input array = arguments.arrays.entries[index].values;
  const std::size_t first = arguments.arrays.first_element(index);
  const int count = room_from(first, array.count, Arrays::chunk);
  const Partial total = total_of_block(
      array.type == DataType::float32    ? share_of<Float32>(array.data, first, count)
      : array.type == DataType::bfloat16 ? share_of<BFloat16>(array.data, first, count)
                                         : share_of<Float16>(array.data, first, count));
  if (threadIdx.x == 0) arguments.partials[blockIdx.x] = total;
}

__global__ void __launch_bounds__(block_threads) add_chunks(const MeasureArguments arguments) {
  const NumberedArray array = arguments.arrays.entries[blockIdx.x];
  const Partial* partials = arguments.partials + arguments.arrays.first_blocks[blockIdx.x];
  const std::size_t count = divide_up(array.values.count, Arrays::chunk);
  Partial own{};
#pragma unroll 4
  for (std::size_t i = threadIdx.x; i < count; i += block_threads) own.add(partials[i]);
  const Partial total = total_of_block(own);
  if (threadIdx.x != 0) return;
  arguments.squares[array.number] = total.squares;
  arguments.largest[array.number] = float8::float_of(total.largest);
}

}  // namespace

void measure(Queue queue, std::span<const Input> arrays, std::byte* room, double* results) {
  std::vector<NumberedArray> numbered;
  for (const Input& array : arrays) {
    with_format(array.type, [&](auto) { numbered.push_back({array, numbered.size()}); });
  }
  clear(queue, results, 2 * arrays.size() * sizeof(double));
  Arrays::for_each(
      numbered, [](const NumberedArray& array) { return array.values.count; },
      [&](const Arrays& batch) {
        const MeasureArguments arguments{batch, reinterpret_cast<Partial*>(room), results,
                                         results + arrays.size()};
        launch(queue, measure_chunks, batch.blocks, block_threads, arguments);
        launch(queue, add_chunks, batch.size, block_threads, arguments);
      });
}

}  // namespace shoal::gpu
