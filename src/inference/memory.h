#pragma once

#include <cstddef>
#include <memory>

namespace shoal::inference {

// Zeros, on huge pages where the system gives them: every token streams through all the weights.
std::shared_ptr<std::byte> allocate(std::size_t bytes);

// Hands out zeros back to back, so that small matrices share huge pages.
class Arena {
 public:
  std::shared_ptr<std::byte> take(std::size_t bytes);

 private:
  std::shared_ptr<std::byte> chunk_;
  std::size_t used_ = 0;
  std::size_t size_ = 0;
};

// Working memory that only grows. Growing loses its contents.
class Scratch {
 public:
  template <class T = float>
  T* hold(std::size_t count) {
    if (count * sizeof(T) > size_) {
      data_ = allocate(2 * count * sizeof(T));
      size_ = 2 * count * sizeof(T);
    }
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  std::shared_ptr<std::byte> data_;
  std::size_t size_ = 0;
};

}  // namespace shoal::inference
