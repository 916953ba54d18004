#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/descriptor.h"

namespace shoal {

std::size_t page_size();

// A file in memory with no name: it is gone when its last descriptor and mapping are, and its
// pages cost nothing until they are touched. `label` shows in /proc.
Descriptor make_memory_file(const char* label);

void resize(const Descriptor& file, std::size_t bytes);

// Owns a writable mapping.
class Mapping {
 public:
  Mapping() = default;
  // Of part of a file, shared with its other mappings.
  Mapping(int file, std::uint64_t offset, std::size_t bytes);

  // Of a file, but writes go to private copies of the pages.
  static Mapping copy_on_write(int file, std::size_t bytes);

  // Of private zeros, which cost nothing until they are touched.
  static Mapping anonymous(std::size_t bytes);

  // Shows another file at the same address.
  void remap(int file, bool is_copy_on_write) const;

  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return data_ ? data_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    void operator()(std::byte* data) const;
    std::size_t bytes;
  };

  Mapping(int flags, int file, std::uint64_t offset, std::size_t bytes);

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace shoal
