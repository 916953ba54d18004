#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "shoal/data_type.h"

namespace shoal {

/// Uninitialised memory, aligned to 64 bytes, that the other ranks of this node can reach, so that
/// collectives on it (or on any part of it) need no staging copy.
///
/// Allocation is local: ranks need not allocate alike, and a buffer serves every group of the
/// process. A forked child shares the contents with its parent instead of getting a copy.
class SharedBuffer {
 public:
  SharedBuffer() = default;
  explicit SharedBuffer(std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? size_ : 0; }

  template <Element T>
  [[nodiscard]] std::span<T> as() const {
    return {reinterpret_cast<T*>(data()), size() / sizeof(T)};
  }

 private:
  struct Release {
    void operator()(std::byte* data) const;
    bool on_heap;
  };

  std::unique_ptr<std::byte, Release> data_;
  std::size_t size_ = 0;
};

}  // namespace shoal
