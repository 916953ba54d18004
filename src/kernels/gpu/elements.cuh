// How elements in memory become a thread's floats and back, a few neighbours at a time.

#pragma once

#include "kernels/gpu/platform.cuh"

#include <stdexcept>

#include "kernels/float8/float8.h"

#define SHOAL_DEVICE __device__ __forceinline__

namespace shoal::gpu {

inline constexpr int block_threads = 256;

template <class T>
SHOAL_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

SHOAL_DEVICE std::int32_t magnitude_bits(float value) {
  return float8::bits_of(value) & float8::magnitude_mask;
}

// Among each `Threads` neighbours.
template <int Threads>
SHOAL_DEVICE std::int32_t largest_among(std::int32_t value) {
#pragma unroll
  for (int mask = 1; mask < Threads; mask *= 2) value = larger(value, exchange(value, mask));
  return value;
}

struct Float32 {
  using Bits = float;
  static SHOAL_DEVICE float widen(Bits bits) { return bits; }
  static SHOAL_DEVICE Bits narrow(float value) { return value; }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static SHOAL_DEVICE float widen(Bits bits) { return float8::float_of(std::uint32_t{bits} << 16); }
  static SHOAL_DEVICE Bits narrow(float value) {
#if __CUDA_ARCH__ >= 800
    Bits bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const std::uint32_t bits = value == value ? float8::bits_of(value) : float8::nan_bits;
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
};

struct Float16 {
  using Bits = std::uint16_t;
  static SHOAL_DEVICE float widen(Bits bits) { return from_half(bits); }
  static SHOAL_DEVICE Bits narrow(float value) { return to_half(value); }
};

template <class Body>
void with_format(DataType type, const Body& body) {
  if (type == DataType::float16) return body(Float16());
  if (type == DataType::bfloat16) return body(BFloat16());
  if (type == DataType::float32) return body(Float32());
  throw std::invalid_argument("shoal: the GPU kernels take float32, bfloat16 and float16");
}

// Neighbours in memory that a thread moves in accesses of up to 16 bytes. They stay in whole words
// until they are used, or each would take a register.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Run {
  static constexpr int per_word = 4 / sizeof(T);

  SHOAL_DEVICE T get(int i) const {
    if constexpr (per_word == 1) {
      return words[i];
    } else {
      return static_cast<T>(words[i / per_word] >> shift(i));
    }
  }

  // The element must still be zero.
  SHOAL_DEVICE void set(int i, T value) {
    if constexpr (per_word == 1) {
      words[i] = value;
    } else {
      words[i / per_word] |= std::uint32_t{value} << shift(i);
    }
  }

  static SHOAL_DEVICE int shift(int i) { return i % per_word * 8 * sizeof(T); }

  std::conditional_t<per_word == 1, T, std::uint32_t> words[Count / per_word];
};

template <class T, int Count>
SHOAL_HOST_DEVICE bool is_aligned(const void* data, std::size_t stride = 0) {
  const std::size_t starts = reinterpret_cast<std::uintptr_t>(data) | stride * sizeof(T);
  return starts % alignof(Run<T, Count>) == 0;
}

// The two ways to move the run at element `at`, of which the first `room` elements exist. A block
// chooses once, so that nothing comes between its loads.

struct Whole {
  template <class T, int Count>
  static SHOAL_DEVICE void load(Run<T, Count>& run, const void* array, std::size_t at, int) {
    run = *reinterpret_cast<const Run<T, Count>*>(static_cast<const T*>(array) + at);
  }

  template <class T, int Count>
  static SHOAL_DEVICE void store(const Run<T, Count>& run, void* array, std::size_t at, int) {
    *reinterpret_cast<Run<T, Count>*>(static_cast<T*>(array) + at) = run;
  }
};

// For edges, and for arrays that are not aligned. Elements that do not exist load as zeros.
struct Piecemeal {
  template <class T, int Count>
  static SHOAL_DEVICE void load(Run<T, Count>& run, const void* array, std::size_t at, int room) {
    run = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < room) run.set(i, static_cast<const T*>(array)[at + i]);
    }
  }

  template <class T, int Count>
  static SHOAL_DEVICE void store(const Run<T, Count>& run, void* array, std::size_t at, int room) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i < room) static_cast<T*>(array)[at + i] = run.get(i);
    }
  }
};

template <class Body>
SHOAL_DEVICE void with_access(bool is_whole, const Body& body) {
  is_whole ? body(Whole()) : body(Piecemeal());
}

// How many of `count` elements there are from `at` on, up to `most`.
SHOAL_DEVICE int room_from(std::size_t at, std::size_t count, int most) {
  return count - at < static_cast<std::size_t>(most) ? static_cast<int>(count - at) : most;
}

}  // namespace shoal::gpu
