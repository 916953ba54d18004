#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "base/descriptor.h"
#include "base/mapping.h"
#include "base/numbers.h"

namespace shoal::shm {

// Below this size, staging a buffer is quicker than telling peers where it is.
inline constexpr std::size_t smallest_shared_buffer = 4 * kib;

// Where some bytes of a heap are, in terms that its process's peers understand.
struct HeapAddress {
  std::uint64_t offset;
  std::byte* in_owner;
};

// The memory behind a process's SharedBuffers: one file, which peers receive when a group forms,
// so that allocating later needs no word with them.
//
// The file is also the process's sign of life. The process holds a POSIX record lock on it, which
// the kernel drops at death and which forked children, unlike descriptors, do not inherit. Closing
// any descriptor of the file would drop the lock too, so a process is never sent its own.
class Heap {
 public:
  static Heap& mine();

  Heap();

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] int descriptor() const { return file_.get(); }

  std::byte* allocate(std::size_t bytes);

  // Ignores blocks inherited from a parent process, which still uses them.
  void release(const std::byte* data);

  // Empty unless peers can reach all of `range`.
  std::optional<HeapAddress> address_of(std::span<const std::byte> range);

  // Swaps the block around `range` out of peers' reach, keeping its contents. After a failed call
  // a stalled peer may wake at any time and finish writing to it.
  void withdraw(std::span<const std::byte> range);

 private:
  struct Block {
    Mapping mapping;
    std::uint64_t offset;
    bool withdrawn = false;
  };

  Block* block_around(std::span<const std::byte> range);
  std::uint64_t take_range(std::size_t bytes);
  void discard(const Block& block);

  std::uint64_t id_ = random_id();
  Descriptor file_ = make_memory_file("shoal-heap");
  std::mutex mutex_;
  std::size_t file_size_ = 0;
  std::map<const std::byte*, Block> blocks_;
  std::map<std::uint64_t, std::size_t> gaps_;  // Unused ranges of the file, by offset.
  std::deque<Block> spares_;                   // Released but still mapped, oldest first.
  std::size_t spare_bytes_ = 0;
};

// Whether the process that made this heap file still runs.
bool owner_is_alive(const Descriptor& heap_file);

}  // namespace shoal::shm
