#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/matmul/matrix.h"

namespace shoal::inference {

// The keys and values of this rank's heads, for a batch of sequences of one length. They are packed
// matrices, so attention is two of the products that the weights use.
class Cache {
 public:
  struct Shape {
    std::size_t layers;
    std::size_t heads;
    std::size_t head_size;
    kernels::WeightType type;

    bool operator==(const Shape&) const = default;
  };

  struct Head {
    kernels::PackedMatrix keys;    // A row for each position.
    kernels::PackedMatrix values;  // A column for each position.
  };

  explicit Cache(const Shape& shape) : shape_(shape) {}
  Cache(const Cache& other);
  Cache& operator=(const Cache&) = delete;

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::size_t length() const { return length_; }
  [[nodiscard]] std::size_t sequences() const { return sequences_.size(); }

  // Makes room for `length` positions. Only an empty cache can change its number of sequences.
  void reserve(std::size_t sequences, std::size_t length);

  [[nodiscard]] Head head(std::size_t sequence, std::size_t layer, std::size_t index) const;

  // Counts positions that have been written.
  void extend(std::size_t positions) { length_ += positions; }
  // Forgets the last positions.
  void shorten(std::size_t positions);

  // Makes sequence i what sequence chosen[i] was, as beam search needs.
  void select(std::span<const std::int64_t> chosen);

 private:
  struct Sequence {
    std::shared_ptr<std::byte> memory;
    std::size_t capacity = 0;
  };

  [[nodiscard]] Head head_in(const Sequence& sequence, std::size_t index) const;
  [[nodiscard]] Sequence make(std::size_t capacity) const;
  void copy(const Sequence& from, const Sequence& to) const;

  Shape shape_;
  std::size_t length_ = 0;
  std::vector<Sequence> sequences_;
};

}  // namespace shoal::inference
