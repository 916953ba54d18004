// Stands in for src/gpu/platform.cuh.

#pragma once

#include <algorithm>
#include <cstring>

#include "emulator.h"
#include "kernels/gpu/api.h"
#include "kernels/reference.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one after another.
#define __shared__ static
#define __syncthreads emulator::barrier
#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define gridDim emulator::grid_size
#define atomicMax(address, value) (*(address) = std::max(*(address), value))

namespace shoal::gpu {

template <class Arguments>
void launch(Queue, void (*kernel)(Arguments), unsigned blocks, unsigned threads,
            Arguments arguments) {
  emulator::run_grid(blocks, threads, [&] { kernel(arguments); });
}

inline void clear(Queue, void* data, std::size_t bytes) {
  std::memset(data, 0, bytes);
}

using emulator::exchange;

inline float from_half(std::uint16_t bits) {
  return testing::reference::ShortFloat<10>::decode(bits);
}

inline std::uint16_t to_half(float value) {
  return testing::reference::ShortFloat<10>::encode(value);
}

}  // namespace shoal::gpu
