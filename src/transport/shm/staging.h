#pragma once

#include "transport/shm/segment.h"

namespace shoal::shm {

// Tells a rank where to leave data for its peers, and where to find theirs. The pattern is: write
// to the outgoing areas, finish a round, call turn(), read the incoming areas.
class Staging {
 public:
  // Which areas a step uses: a pair slot for each peer, or one broadcast slot that all peers read.
  enum class Via { pair_slots, broadcast_slot };

  Staging(const Segment& segment, int rank, int size)
      : segment_(segment), rank_(rank), size_(size) {}

  // With one peer, a pair slot does a broadcast slot's job, and faster.
  [[nodiscard]] Via to_all() const { return size_ == 2 ? Via::pair_slots : Via::broadcast_slot; }

  [[nodiscard]] std::size_t capacity(Via via) const {
    return via == Via::pair_slots ? segment_.pair_slot_bytes() : Segment::broadcast_slot_bytes;
  }

  // The two pair slots of a pair of ranks change hands at each turn, so a rank writes to the pair
  // slot that it has just read. That needs no second buffer, and the lines are already in the
  // writer's cache: each crosses between cores once per turn instead of twice, which doubles the
  // bandwidth.
  [[nodiscard]] std::byte* pair_slot(int peer) const {
    return swapped_ ? segment_.pair_slot(peer, rank_) : segment_.pair_slot(rank_, peer);
  }

  // The pair slot that the peer is filling now.
  [[nodiscard]] const std::byte* next_pair_slot(int peer) const {
    return swapped_ ? segment_.pair_slot(rank_, peer) : segment_.pair_slot(peer, rank_);
  }

  [[nodiscard]] std::byte* outgoing(Via via, int peer) const {
    return via == Via::pair_slots ? pair_slot(peer)
                                  : segment_.broadcast_slot(rank_, second_broadcast_slot_);
  }

  [[nodiscard]] const std::byte* incoming(Via via, int peer) const {
    return via == Via::pair_slots ? pair_slot(peer)
                                  : segment_.broadcast_slot(peer, !second_broadcast_slot_);
  }

  // Broadcast slots alternate. A broadcast slot is written again two turns later, and to end the
  // round in between, every rank must have finished reading it.
  void turn(Via via) {
    bool& side = via == Via::pair_slots ? swapped_ : second_broadcast_slot_;
    side = !side;
  }

 private:
  const Segment& segment_;
  int rank_;
  int size_;
  bool swapped_ = false;
  bool second_broadcast_slot_ = false;
};

}  // namespace shoal::shm
