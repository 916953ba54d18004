#include "kernels/copy/copy.h"

#include <cstdint>
#include <cstring>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/copy/copy.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

using Words = hn::ScalableTag<std::uint64_t>;
constexpr std::size_t vector_bytes = hn::MaxLanes(Words()) * sizeof(std::uint64_t);
constexpr std::size_t line_bytes = 64;
constexpr std::size_t block_bytes = 2 * line_bytes;

enum class Stores : std::uint8_t { cached, streamed };

// The recursion puts all loads before all stores: a load that follows a store to the same offset in
// another page can stall.
template <std::size_t Bytes, Stores Kind = Stores::cached, class... Loaded>
HWY_INLINE void copy_exactly(std::byte* to, const std::byte* from, Loaded... loaded) {
  constexpr std::size_t done = sizeof...(Loaded) * vector_bytes;
  if constexpr (Bytes < vector_bytes) {
    std::memcpy(to, from, Bytes);
  } else if constexpr (done < Bytes) {
    copy_exactly<Bytes, Kind>(to, from, loaded..., load_bits(Words(), from + done));
  } else if constexpr (Kind == Stores::cached) {
    ((store_bits(Words(), loaded, to), to += vector_bytes), ...);
  } else {
    ((hn::Stream(loaded, Words(), reinterpret_cast<std::uint64_t*>(to)), to += vector_bytes), ...);
  }
}

// Copies up to 2 * Piece bytes as two pieces, one from each end, which may overlap.
template <std::size_t Piece>
HWY_INLINE void copy_short(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes >= Piece) {
    copy_exactly<Piece>(to, from);
    copy_exactly<Piece>(to + bytes - Piece, from + bytes - Piece);
  } else if constexpr (Piece > 1) {
    copy_short<Piece / 2>(to, from, bytes);
  }
}

std::size_t bytes_to_line_boundary(const std::byte* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % line_bytes;
}

// Not memcpy: on AMD processors glibc's is over ten times slower on ranges of 4 to 64 KiB
// when the two ranges start at nearly the same offset in their pages.
void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes <= 2 * block_bytes) return copy_short<block_bytes>(to, from, bytes);

  const std::size_t last = bytes - block_bytes;
  copy_exactly<line_bytes>(to, from);
  for (std::size_t at = bytes_to_line_boundary(to); at < last; at += block_bytes) {
    copy_exactly<block_bytes>(to + at, from + at);
  }
  copy_exactly<block_bytes>(to + last, from + last);
}

// Only whole cache lines are streamed: part of one would cost a read from memory as well.
HWY_INLINE void stream_unfenced(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t at = HWY_MIN(bytes, bytes_to_line_boundary(to));
  copy(to, from, at);
  for (; bytes - at >= block_bytes; at += block_bytes) {
    copy_exactly<block_bytes, Stores::streamed>(to + at, from + at);
  }
  copy(to + at, from + at, bytes - at);
}

void stream(std::byte* to, const std::byte* from, std::size_t bytes) {
  stream_unfenced(to, from, bytes);
  hwy::FlushStream();
}

// memcpy uses the string instructions, which overwrite a line without first fetching it from the
// core that has it. That makes a broadcast 1.7 times as fast, outside the case that copy() avoids.
void copy_alone(const Copy& one) {
  constexpr std::size_t page_bytes = 4096;
  if (one.streamed) return stream(one.to, one.from, one.bytes);
  const std::size_t gap =
      (reinterpret_cast<std::uintptr_t>(one.to) - reinterpret_cast<std::uintptr_t>(one.from)) %
      page_bytes;
  const bool nearly_same_offset = gap != 0 && HWY_MIN(gap, page_bytes - gap) < line_bytes;
  if (one.bytes <= page_bytes || nearly_same_offset) return copy(one.to, one.from, one.bytes);
  std::memcpy(one.to, one.from, one.bytes);
}

void copy_together(std::span<const Copy> copies) {
  constexpr std::size_t stretch = 1024;
  std::size_t longest = 0;
  std::size_t total = 0;
  bool any_streamed = false;
  for (const Copy& one : copies) {
    longest = HWY_MAX(longest, one.bytes);
    total += one.bytes;
    any_streamed |= one.streamed;
  }
  for (const Copy& one : copies) {
    if (one.bytes == total) return copy_alone(one);
  }
  for (std::size_t at = 0; at < longest; at += stretch) {
    for (const Copy& one : copies) {
      // A streamed copy runs a little ahead, so that its stretches end on its own cache lines.
      const std::size_t lead = one.streamed ? bytes_to_line_boundary(one.to) : 0;
      const std::size_t first = at == 0 ? 0 : at + lead;
      const std::size_t last = HWY_MIN(at + stretch + lead, one.bytes);
      if (first >= last) continue;
      if (one.streamed) {
        stream_unfenced(one.to + first, one.from + first, last - first);
      } else {
        copy(one.to + first, one.from + first, last - first);
      }
    }
  }
  if (any_streamed) hwy::FlushStream();
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(copy);
HWY_EXPORT(stream);
HWY_EXPORT(copy_together);

void copy(std::byte* to, const std::byte* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(copy)(to, from, bytes);
}

void stream(std::byte* to, const std::byte* from, std::size_t bytes) {
  HWY_DYNAMIC_DISPATCH(stream)(to, from, bytes);
}

void copy_together(std::span<const Copy> copies) {
  HWY_DYNAMIC_DISPATCH(copy_together)(copies);
}

}  // namespace shoal::kernels
#endif
