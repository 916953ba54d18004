// All that differs between CUDA and HIP. The tests put an emulator in this file's place.

#pragma once

#ifdef __HIPCC__
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#define SHOAL_RUNTIME(name) hip##name
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define SHOAL_RUNTIME(name) cuda##name
#endif

#include <stdexcept>
#include <string>

#include "kernels/gpu/api.h"

namespace shoal::gpu {

inline void check(SHOAL_RUNTIME(Error_t) error) {
  if (error == SHOAL_RUNTIME(Success)) return;
  throw std::runtime_error(std::string("shoal: a GPU kernel could not be queued: ") +
                           SHOAL_RUNTIME(GetErrorString)(error) +
                           ". Without SHOAL_GPU_KERNELS, torch's operators do this work.");
}

// The calling thread may never have used the device.
inline auto enter(Queue queue) {
  check(SHOAL_RUNTIME(SetDevice)(queue.device));
  return static_cast<SHOAL_RUNTIME(Stream_t)>(queue.stream);
}

template <class Arguments>
void launch(Queue queue, void (*kernel)(Arguments), unsigned blocks, unsigned threads,
            Arguments arguments) {
  static_assert(sizeof arguments <= 4096);
  void* pointers[] = {&arguments};
  check(SHOAL_RUNTIME(LaunchKernel)(reinterpret_cast<const void*>(kernel), blocks, threads,
                                    pointers, 0, enter(queue)));
}

inline void clear(Queue queue, void* data, std::size_t bytes) {
  check(SHOAL_RUNTIME(MemsetAsync)(data, 0, bytes, enter(queue)));
}

// The value of the thread whose number differs in the bits of `mask`, which is below 32. Every
// thread of the block must call it, so a warp may be any multiple of 32 wide.
__device__ inline std::int32_t exchange(std::int32_t value, int mask) {
#ifdef __HIPCC__
  return __shfl_xor(value, mask);
#else
  return __shfl_xor_sync(~0U, value, mask);
#endif
}

__device__ inline float from_half(std::uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

__device__ inline std::uint16_t to_half(float value) {
  return __half_as_ushort(__float2half_rn(value));
}

}  // namespace shoal::gpu
