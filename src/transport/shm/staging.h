#pragma once

#include "transport/shm/segment.h"

namespace shoal::shm {

// Tells a rank where to leave data for its peers, and where to find theirs. The pattern is: write
// to the outgoing areas, finish a round, call turn(), read the incoming areas.
class Staging {
 public:
  // Which areas a step uses: a box for each peer, or one board that all peers read.
  enum class Via { boxes, board };

  Staging(const Segment& segment, int rank, int size)
      : segment_(segment), rank_(rank), size_(size) {}

  // With one peer, a box does a board's job, and faster.
  [[nodiscard]] Via to_all() const { return size_ == 2 ? Via::boxes : Via::board; }

  [[nodiscard]] std::size_t capacity(Via via) const {
    return via == Via::boxes ? segment_.box_bytes() : Segment::board_bytes;
  }

  // The two boxes of a pair of ranks change hands at each turn, so a rank writes to the box that it
  // has just read. That needs no second buffer, and the lines are already in the writer's cache:
  // each crosses between cores once per turn instead of twice, which doubles the bandwidth.
  [[nodiscard]] std::byte* box(int peer) const {
    return swapped_ ? segment_.box(peer, rank_) : segment_.box(rank_, peer);
  }

  // The box that the peer is filling now.
  [[nodiscard]] const std::byte* next_box(int peer) const {
    return swapped_ ? segment_.box(rank_, peer) : segment_.box(peer, rank_);
  }

  [[nodiscard]] std::byte* outgoing(Via via, int peer) const {
    return via == Via::boxes ? box(peer) : segment_.board(rank_, second_board_);
  }

  [[nodiscard]] const std::byte* incoming(Via via, int peer) const {
    return via == Via::boxes ? box(peer) : segment_.board(peer, !second_board_);
  }

  // Boards alternate. A board is written again two turns later, and to end the round in between,
  // every rank must have finished reading it.
  void turn(Via via) {
    bool& side = via == Via::boxes ? swapped_ : second_board_;
    side = !side;
  }

 private:
  const Segment& segment_;
  int rank_;
  int size_;
  bool swapped_ = false;
  bool second_board_ = false;
};

}  // namespace shoal::shm
