#pragma once

#include <cstddef>
#include <span>

namespace shoal::kernels {

// Copies `bytes` bytes between ranges that do not overlap. Both pointers may be null if `bytes`
// is 0.
void copy(std::byte* to, const std::byte* from, std::size_t bytes);

// Like copy(), but bypasses the cache where the processor can. Ends with a store fence, so a later
// release store publishes the data.
void stream(std::byte* to, const std::byte* from, std::size_t bytes);

struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t bytes = 0;
  bool streamed = false;
};

/// Makes the copies side by side, a short stretch of each in turn. While one waits for memory, the
/// CPU fetches for the others. A copy that is not streamed may overwrite the source of an earlier
/// one that starts at the same address.
void copy_together(std::span<const Copy> copies);

}  // namespace shoal::kernels
