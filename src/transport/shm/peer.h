#pragma once

#include <memory>
#include <mutex>

#include "transport/shm/heap.h"

namespace shoal::shm {

// A process that hosts ranks of our groups, perhaps our own. All groups share one Peer for it, so
// descriptors grow with the number of processes and not with the number of groups.
class Peer {
 public:
  // `heap_file` is empty for our own process.
  static std::shared_ptr<Peer> adopt(std::uint64_t heap_id, Descriptor heap_file);

  explicit Peer(Descriptor heap_file) : heap_file_(std::move(heap_file)) {}

  [[nodiscard]] bool is_mine() const { return !heap_file_; }
  [[nodiscard]] bool is_alive() const { return is_mine() || owner_is_alive(heap_file_); }
  [[nodiscard]] int descriptor() const;

  // A view of the peer's heap that covers at least its first `bytes`.
  std::shared_ptr<const Mapping> view(std::size_t bytes);

 private:
  Descriptor heap_file_;
  std::mutex mutex_;
  std::shared_ptr<const Mapping> view_;
};

// One thread's way into a peer's heap, which takes no lock once it is wide enough.
class HeapWindow {
 public:
  explicit HeapWindow(std::shared_ptr<Peer> peer) : peer_(std::move(peer)) {}

  // Makes `bytes` at `address` reachable. Pointers that at() gave before may become invalid.
  void cover(HeapAddress address, std::size_t bytes) {
    const std::size_t end = address.offset + bytes;
    if (!peer_->is_mine() && (!view_ || view_->size() < end)) view_ = peer_->view(end);
  }

  [[nodiscard]] std::byte* at(HeapAddress address) const {
    return peer_->is_mine() ? address.in_owner : view_->data() + address.offset;
  }

 private:
  std::shared_ptr<Peer> peer_;
  std::shared_ptr<const Mapping> view_;
};

}  // namespace shoal::shm
