#pragma once

#include <cstddef>

namespace shoal::kernels {

// Copies `bytes` bytes between ranges that do not overlap. Both pointers may be null if `bytes`
// is 0.
void copy(std::byte* to, const std::byte* from, std::size_t bytes);

// Like copy(), but bypasses the cache where the processor can. Ends with a store fence, so a later
// release store publishes the data.
void stream(std::byte* to, const std::byte* from, std::size_t bytes);

}  // namespace shoal::kernels
