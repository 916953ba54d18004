#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "shoal/data_type.h"

namespace shoal::training {

struct ParameterShape {
  DataType type;
  std::size_t count;
  bool is_local;           // This rank updates all of it, from a gradient that needs no reduction.
  std::uint64_t form = 0;  // A hash of whatever else must be the same on all ranks.
};

// The elements from `first` up to `last`.
struct Range {
  [[nodiscard]] std::size_t count() const { return last - first; }
  [[nodiscard]] Range within(Range other) const {
    const std::size_t start = std::clamp(first, other.first, other.last);
    return {start, std::clamp(last, start, other.last)};
  }

  std::size_t first = 0;
  std::size_t last = 0;
};

// A bucket is the unit of reduction: one large parameter, or many small ones of one type laid end
// to end. It is padded to split into equal slices, and each rank owns one slice. So a rank's piece
// of a parameter is a single range, which may be empty.
struct Bucket {
  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }

  DataType type;
  std::size_t count = 0;
  std::size_t byte_offset = 0;  // In its block of weights.
  std::vector<int> members{};
};

struct Placement {
  ParameterShape shape;
  int bucket = -1;    // None for a local parameter.
  Range in_bucket{};  // Where all of the parameter is.
  Range piece{};      // This rank's elements of the parameter.
};

// Which rank keeps which elements. It depends only on the shapes and the number of ranks.
class Plan {
 public:
  Plan(int rank, int size) : rank_(rank), size_(size) {}

  // Numbers the parameters after the existing ones, and gives them buckets of their own in a new
  // block of weights. Returns that block's bytes.
  std::size_t add(std::span<const ParameterShape> shapes);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::vector<Placement>& parameters() const { return parameters_; }
  [[nodiscard]] const std::vector<Bucket>& buckets() const { return buckets_; }

  // Each rank's elements of a parameter. A local parameter has only this rank's.
  [[nodiscard]] std::vector<Range> pieces(int parameter) const;

  [[nodiscard]] Range slice(const Bucket& bucket, int rank) const {
    const std::size_t count = bucket.count / size_;
    return {rank * count, (rank + 1) * count};
  }

 private:
  [[nodiscard]] Range piece(const Placement& placement, int rank) const;

  int rank_;
  int size_;
  std::vector<Placement> parameters_;
  std::vector<Bucket> buckets_;
};

}  // namespace shoal::training
