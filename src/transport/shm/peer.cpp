#include "transport/shm/peer.h"

#include <bit>

#include "base/process.h"

namespace shoal::shm {

std::shared_ptr<Peer> Peer::adopt(std::uint64_t heap_id, Descriptor heap_file) {
  return per_process<WeakTable<Peer>>().find_or(
      heap_id, [&] { return std::make_shared<Peer>(std::move(heap_file)); });
}

int Peer::descriptor() const {
  return is_mine() ? Heap::mine().descriptor() : heap_file_.get();
}

// A new view starts with no page mapped, so views double. They may reach past the end of the file.
std::shared_ptr<const Mapping> Peer::view(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!view_ || view_->size() < bytes) {
    view_ = std::make_shared<Mapping>(descriptor(), 0, std::bit_ceil(std::max(bytes, 64 * mib)));
  }
  return view_;
}

}  // namespace shoal::shm
