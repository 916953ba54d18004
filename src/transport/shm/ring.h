#pragma once

#include <algorithm>
#include <span>

#include "kernels/copy/copy.h"
#include "transport/shm/segment.h"

namespace shoal::shm {

// A queue of bytes from one rank to one other. Each side publishes its cursor with a release store
// and reads the other's with an acquire load, so the reader sees the bytes that the cursor covers,
// and the writer reuses only bytes that have been read. Everything moves in whole cache lines.
class Ring {
 public:
  Ring(const Segment& segment, int from, int to)
      : data_(segment.ring(from, to)),
        capacity_(segment.ring_bytes()),
        cursors_(&segment.cursors(from, to)) {}

  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  static constexpr std::size_t footprint(std::size_t bytes) { return round_up(bytes, cache_line); }

 protected:
  // Calls `move(ring bytes, offset, length)` for the one or two runs that make up the next `bytes`.
  template <class Move>
  void advance(std::size_t bytes, const Move& move) {
    const std::size_t start = position_ & (capacity_ - 1);
    const std::size_t first = std::min(bytes, capacity_ - start);
    move(data_ + start, 0, first);
    if (first < bytes) move(data_, first, bytes - first);
    position_ += footprint(bytes);
  }

  std::byte* data_;
  std::size_t capacity_;
  RingCursors* cursors_;
  std::uint64_t position_ = 0;
};

class RingWriter : public Ring {
 public:
  using Ring::Ring;

  // The reader's cursor is fetched only when the last known one does not do.
  bool has_room(std::size_t bytes) {
    if (position_ + bytes > read_ + capacity_)
      read_ = cursors_->read.load(std::memory_order_acquire);
    return position_ + bytes <= read_ + capacity_;
  }

  void put(std::span<const std::byte> bytes) {
    advance(bytes.size(), [&](std::byte* run, std::size_t offset, std::size_t length) {
      kernels::copy(run, bytes.data() + offset, length);
    });
  }

  void publish() { cursors_->written.store(position_, std::memory_order_release); }

 private:
  std::uint64_t read_ = 0;
};

class RingReader : public Ring {
 public:
  using Ring::Ring;

  [[nodiscard]] bool is_empty() const {
    // The record's first line then crosses between the cores beside the cursor, not after it.
    __builtin_prefetch(data_ + (position_ & (capacity_ - 1)));
    return cursors_->written.load(std::memory_order_acquire) == position_;
  }

  void take(std::span<std::byte> bytes) {
    advance(bytes.size(), [&](const std::byte* run, std::size_t offset, std::size_t length) {
      kernels::copy(bytes.data() + offset, run, length);
    });
  }

  void release() { cursors_->read.store(position_, std::memory_order_release); }
};

}  // namespace shoal::shm
