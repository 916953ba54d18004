#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.h"

namespace shoal::shm {

std::size_t page_size();

// A file in memory with no name: it is gone when its last descriptor and mapping are, and its
// pages cost nothing until they are touched. `label` shows in /proc.
Descriptor make_memory_file(const char* label);

void resize(const Descriptor& file, std::size_t bytes);

// Owns a shared, writable mapping of part of a file.
class Mapping {
 public:
  Mapping() = default;
  Mapping(int file, std::uint64_t offset, std::size_t bytes);

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    void operator()(std::byte* data) const;
    std::size_t bytes;
  };

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace shoal::shm
