#pragma once

#include <span>

#include "transport/shm/ring.h"

namespace shoal {

// An ordered, two-way stream of records between this rank and one other. A record is a header of
// at most a cache line, and a payload. No call blocks.
class Pipe {
 public:
  virtual ~Pipe() = default;

  [[nodiscard]] virtual std::size_t longest_payload() const = 0;

  // False if there is no room now.
  virtual bool write(std::span<const std::byte> header, std::span<const std::byte> payload) = 0;

  // If it returns true, read the header, then the payload, and release the record.
  virtual bool open_next() = 0;
  virtual void read(std::span<std::byte> to) = 0;
  virtual void release() = 0;

  // Wakes the other rank, after writing to it or making room for it.
  virtual void alert_peer() = 0;
};

// Within a node. Ranks are local ranks.
class RingPipe final : public Pipe {
 public:
  RingPipe(const shm::Segment& segment, int rank, int peer)
      : out_(segment, rank, peer),
        in_(segment, peer, rank),
        bell_(segment.member(peer).mail_bell) {}

  // Small enough that the reader can work on one part while the next is written.
  [[nodiscard]] std::size_t longest_payload() const override {
    return out_.capacity() / 4 - cache_line;
  }

  bool write(std::span<const std::byte> header, std::span<const std::byte> payload) override {
    if (!out_.has_room(cache_line + shm::Ring::footprint(payload.size()))) return false;
    out_.put(header);
    out_.put(payload);
    out_.publish();
    return true;
  }

  bool open_next() override { return !in_.is_empty(); }
  void read(std::span<std::byte> to) override { in_.take(to); }
  void release() override { in_.release(); }
  void alert_peer() override { bell_.ring(); }

 private:
  shm::RingWriter out_;
  shm::RingReader in_;
  shm::Bell& bell_;
};

}  // namespace shoal
