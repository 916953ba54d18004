// Many arrays in one launch. Their table travels as the kernel's argument, so nothing is copied to
// the device first, and each block takes one chunk of one array.

#pragma once

#include "kernels/gpu/elements.cuh"

namespace shoal::gpu {

template <class Entry, int ChunkElements>
struct Batch {
  static constexpr int chunk = ChunkElements;
  // Arguments may have 4 KiB, and the kernel has others.
  static constexpr int capacity = 3968 / (sizeof(Entry) + sizeof(unsigned));

  // Of this block.
  SHOAL_DEVICE int index() const {
    int low = 0;
    for (int high = size; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_blocks[middle] <= blockIdx.x ? low : high) = middle;
    }
    return low;
  }

  SHOAL_DEVICE std::size_t first_element(int index) const {
    return std::size_t{blockIdx.x - first_blocks[index]} * chunk;
  }

  // Calls `visit` with batches of the entries for which `count_of` is not zero.
  template <class CountOf, class Visit>
  static void for_each(std::span<const Entry> all, const CountOf& count_of, const Visit& visit) {
    Batch batch{};
    for (const Entry& entry : all) {
      if (count_of(entry) == 0) continue;
      batch.entries[batch.size] = entry;
      batch.first_blocks[batch.size++] = batch.blocks;
      batch.blocks += divide_up(count_of(entry), chunk);
      if (batch.size < capacity) continue;
      visit(batch);
      batch.size = batch.blocks = 0;
    }
    if (batch.size != 0) visit(batch);
  }

  Entry entries[capacity];
  unsigned first_blocks[capacity];
  int size;
  unsigned blocks;
};

}  // namespace shoal::gpu
