#include "transport/shm/heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "base/process.h"

namespace shoal::shm {
namespace {

// A training step allocates the same sizes again and again, and a fresh block costs page faults
// in every process that touches it.
constexpr std::size_t most_spare_bytes = 256 * mib;
constexpr std::size_t most_spares = 64;

struct flock life_lock() {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_len = 1;
  return lock;
}

// The kernel accepts any size for a sparse file, and would kill the process later instead.
void check_fits_machine(std::size_t bytes) {
  struct sysinfo machine{};
  if (sysinfo(&machine) != 0) fail_system("read the machine's memory size");
  const std::size_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > total) {
    fail(ErrorKind::system, "cannot allocate {} bytes: this machine has {}", bytes, total);
  }
}

}  // namespace

Heap& Heap::mine() {
  return per_process<Heap>();
}

Heap::Heap() {
  const struct flock lock = life_lock();
  if (fcntl(file_.get(), F_SETLK, &lock) != 0) fail_system("lock shared memory");
}

std::byte* Heap::allocate(std::size_t bytes) {
  check_fits_machine(bytes);
  bytes = round_up(bytes, page_size());
  const std::lock_guard lock(mutex_);
  const auto spare = std::find_if(spares_.rbegin(), spares_.rend(), [&](const Block& block) {
    return block.mapping.size() == bytes;
  });
  Block block{};
  if (spare != spares_.rend()) {
    block = std::move(*spare);
    spares_.erase(std::next(spare).base());
    spare_bytes_ -= bytes;
  } else {
    block.offset = take_range(bytes);
    block.mapping = Mapping(file_.get(), block.offset, bytes);
  }
  std::byte* data = block.mapping.data();
  blocks_.emplace(data, std::move(block));
  return data;
}

void Heap::release(const std::byte* data) {
  const std::lock_guard lock(mutex_);
  auto entry = blocks_.extract(data);
  if (!entry) return;
  Block& block = entry.mapped();
  if (block.withdrawn || block.mapping.size() > most_spare_bytes) return discard(block);
  spare_bytes_ += block.mapping.size();
  spares_.push_back(std::move(block));
  while (spare_bytes_ > most_spare_bytes || spares_.size() > most_spares) {
    spare_bytes_ -= spares_.front().mapping.size();
    discard(spares_.front());
    spares_.pop_front();
  }
}

std::optional<HeapAddress> Heap::address_of(std::span<const std::byte> range) {
  const std::lock_guard lock(mutex_);
  const Block* block = block_around(range);
  if (block == nullptr || block->withdrawn) return std::nullopt;
  const auto skip = static_cast<std::size_t>(range.data() - block->mapping.data());
  return HeapAddress{block->offset + skip, block->mapping.data() + skip};
}

void Heap::withdraw(std::span<const std::byte> range) {
  const std::lock_guard lock(mutex_);
  Block* block = block_around(range);
  if (block == nullptr) return;
  block->withdrawn = true;
  const std::size_t skip = round_down(range.data() - block->mapping.data(), page_size());
  std::byte* first = block->mapping.data() + skip;
  const std::size_t bytes = round_up(range.data() + range.size() - first, page_size());
  void* copy = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) fail_system("copy a shared buffer");
  std::memcpy(copy, first, bytes);
  // Not through libc: once UCX is loaded, its hook on mremap loses the last argument.
  if (syscall(SYS_mremap, copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, first) == -1) {
    fail_system("replace a shared buffer");
  }
}

Heap::Block* Heap::block_around(std::span<const std::byte> range) {
  const auto next = blocks_.upper_bound(range.data());
  if (next == blocks_.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  const std::byte* end = block.mapping.data() + block.mapping.size();
  return range.data() + range.size() <= end ? &block : nullptr;
}

std::uint64_t Heap::take_range(std::size_t bytes) {
  const auto gap = std::find_if(gaps_.begin(), gaps_.end(),
                                [&](const auto& entry) { return entry.second >= bytes; });
  if (gap == gaps_.end()) {
    resize(file_, file_size_ + bytes);
    return std::exchange(file_size_, file_size_ + bytes);
  }
  const auto [offset, length] = *gap;
  gaps_.erase(gap);
  if (length > bytes) gaps_[offset + bytes] = length - bytes;
  return offset;
}

void Heap::discard(const Block& block) {
  std::size_t bytes = block.mapping.size();
  fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
            static_cast<off_t>(block.offset), static_cast<off_t>(bytes));
  if (block.withdrawn) return;  // A peer may yet write there, so the range is never used again.
  if (auto after = gaps_.extract(block.offset + bytes)) bytes += after.mapped();
  const auto gap = gaps_.emplace(block.offset, bytes).first;
  if (gap == gaps_.begin()) return;
  if (const auto before = std::prev(gap); before->first + before->second == block.offset) {
    before->second += bytes;
    gaps_.erase(gap);
  }
}

bool owner_is_alive(const Descriptor& heap_file) {
  struct flock lock = life_lock();
  if (fcntl(heap_file.get(), F_GETLK, &lock) != 0) fail_system("check on a peer");
  return lock.l_type != F_UNLCK;
}

}  // namespace shoal::shm
