#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/parallel.h"

namespace shoal::kernels {

// An array of any strides, with at least one element. It owns nothing.
class Strided {
 public:
  // `width` is the bytes of an element: 1, 2, 4, 8 or 16. `strides` count elements, and are empty
  // for a dense array.
  Strided(std::byte* first, std::int64_t width, std::span<const std::int64_t> shape,
          std::span<const std::int64_t> strides);

  // False only if no two elements share memory.
  [[nodiscard]] bool may_overlap_itself() const;

  // These copy between the array and its elements in logical order.
  void pack(std::byte* to, const ParallelFor& parallel_for = in_sequence) const;
  void unpack(const std::byte* from, const ParallelFor& parallel_for = in_sequence) const;

 private:
  struct Axis {
    std::int64_t length;
    std::int64_t step;  // In bytes.
    std::int64_t dense_step;
  };

  void copy(std::byte* dense, bool packs, const ParallelFor& parallel_for) const;

  std::byte* first_;
  std::int64_t width_;
  // Innermost first. Axes of length 1 are left out, and one that continues another is joined to it.
  std::vector<Axis> axes_;
};

}  // namespace shoal::kernels
