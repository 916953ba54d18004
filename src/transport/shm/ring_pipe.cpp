#include "transport/shm/ring_pipe.h"

#include <utility>

namespace shoal::shm {

RingPipe::RingPipe(const Segment& segment, int rank, int peer)
    : segment_(segment),
      rank_(rank),
      peer_(peer),
      out_(segment, rank, peer),
      in_(segment, peer, rank) {
  for (int number = 0; number < Segment::bulk_slots_each; ++number) {
    bulk_slots_.push_back(number + (rank > peer ? Segment::bulk_slots_each : 0));
  }
}

void RingPipe::collect_bulk_slots() {
  std::atomic<unsigned>& returned = segment_.cursors(rank_, peer_).empty_bulk_slots;
  if (returned.load(std::memory_order_relaxed) == 0) return;
  const unsigned mask = returned.exchange(0, std::memory_order_acquire);
  for (int number = 0; number < 2 * Segment::bulk_slots_each; ++number) {
    if ((mask >> number & 1) != 0) bulk_slots_.push_back(number);
  }
}

bool RingPipe::write(std::span<const std::byte> header, std::span<const std::byte> payload) {
  const bool in_ring = payload.size() <= out_.capacity() / 8;
  if (!out_.has_room(cache_line + (in_ring ? Ring::footprint(payload.size()) : 0))) return false;
  Frame frame{{}, no_bulk_slot};
  std::ranges::copy(header, frame.header.begin());
  if (!in_ring) {
    if (bulk_slots_.empty()) collect_bulk_slots();
    if (bulk_slots_.empty()) return false;
    frame.bulk_slot = bulk_slots_.back();
    bulk_slots_.pop_back();
    const kernels::Copy copy{segment_.bulk_slot(rank_, peer_, frame.bulk_slot), payload.data(),
                             payload.size()};
    kernels::copy_together({&copy, 1});
  }
  out_.put(std::as_bytes(std::span(&frame, 1)));
  if (in_ring) out_.put(payload);
  out_.publish();
  return true;
}

bool RingPipe::open_next() {
  if (in_.is_empty()) return false;
  in_.take(std::as_writable_bytes(std::span(&opened_, 1)));
  header_is_read_ = false;
  return true;
}

void RingPipe::read(std::span<std::byte> to) {
  if (!std::exchange(header_is_read_, true)) {
    std::copy_n(opened_.header.begin(), to.size(), to.begin());
  } else if (opened_.bulk_slot == no_bulk_slot) {
    in_.take(to);
  } else {
    const kernels::Copy copy{to.data(), segment_.bulk_slot(rank_, peer_, opened_.bulk_slot),
                             to.size()};
    kernels::copy_together({&copy, 1});
  }
}

void RingPipe::release() {
  in_.release();
  if (opened_.bulk_slot == no_bulk_slot) return;
  // Those that came back count towards this rank's half. The peer returned them before it sent this
  // record, so they are seen here.
  collect_bulk_slots();
  if (std::ssize(bulk_slots_) < Segment::bulk_slots_each)
    return bulk_slots_.push_back(opened_.bulk_slot);
  segment_.cursors(peer_, rank_)
      .empty_bulk_slots.fetch_or(1U << opened_.bulk_slot, std::memory_order_release);
}

}  // namespace shoal::shm
