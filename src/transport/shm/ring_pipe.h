#pragma once

#include <vector>

#include "transport/pipe.h"
#include "transport/shm/ring.h"

namespace shoal::shm {

// A pipe within a node. Ranks are local ranks.
//
// A short payload follows its header in the ring. A long one goes in a bulk slot, which then
// belongs to the reader. If that has something to send back, it fills the bulk slot that it has
// just read, so the lines cross between the cores once and not twice. A rank that holds more than
// its half of the bulk slots hands one back empty, so neither can be left without.
//
// The ring's release store publishes a full bulk slot. An empty one is handed over by a release on
// `empty_bulk_slots` and taken by an acquire, so it is not overwritten while it is being read.
class RingPipe final : public Pipe {
 public:
  RingPipe(const Segment& segment, int rank, int peer);

  // Small enough that the reader can work on one part while the next is written.
  [[nodiscard]] std::size_t longest_payload() const override { return segment_.bulk_slot_bytes(); }

  bool write(std::span<const std::byte> header, std::span<const std::byte> payload) override;
  bool open_next() override;
  void read(std::span<std::byte> to) override;
  void release() override;
  void alert_peer() override { segment_.member(peer_).message_event.notify_all(); }

 private:
  static constexpr int no_bulk_slot = -1;

  struct Frame {
    std::array<std::byte, longest_header> header;
    int bulk_slot;
  };

  void collect_bulk_slots();

  const Segment& segment_;
  int rank_;
  int peer_;
  RingWriter out_;
  RingReader in_;
  std::vector<int> bulk_slots_;  // Empty ones, the last read at the back.
  Frame opened_{};
  bool header_is_read_ = false;
};

}  // namespace shoal::shm
