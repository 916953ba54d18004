#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>

#include "base/mapping.h"
#include "base/numbers.h"
#include "shoal/error.h"
#include "transport/shm/event_count.h"
#include "transport/shm/wait_notice.h"

namespace shoal::shm {

// CPUs fetch cache lines in pairs, so what different ranks write is kept 128 bytes apart.

// A rank's word to the others in one round. `round` is stored last, with release ordering.
struct alignas(128) Post {
  std::atomic<std::uint64_t> round;
  std::array<std::atomic<std::uint64_t>, 7> words;
};

// When a rank came to a round. `round` is stored last, with release ordering.
struct alignas(128) Stamp {
  std::atomic<std::uint64_t> round;
  std::atomic<Clock::time_point> time;
};

// Text that is cut short if it does not fit.
struct FixedString {
  void set(std::string_view text);
  [[nodiscard]] std::string get() const { return characters.data(); }

  std::array<char, 1024> characters;
};

// All that one rank writes, apart from data.
struct Member {
  // Two posts: a rank can be at most one round ahead of its slowest peer, so the post that it
  // overwrites has been read by everyone.
  std::array<Post, 2> posts;
  std::array<Stamp, 2> stamps;
  EventCount message_event;
  std::atomic<bool> has_left;
  std::atomic<Clock::time_point>
      heartbeat;  // When its watchdog last ran, if the group has a network.
  std::uint64_t heap_id;
  int pid;
  ErrorKind failure_kind;
  int dead_rank;
  FixedString failure;
  FixedString call;  // Filled only when ranks disagree.
  // The call that it has timed out in, or 0, and what to say of it. Written once, the number last.
  std::atomic<std::uint64_t> stall_query_number;
  FixedString stall_query;
  WaitNoticeSlot wait_notice;
};

struct Common {
  EventCount round_event;
  // 1 + the rank whose `failure` explains why the group failed, or 0.
  std::atomic<int> reporter;
  // There are more ranks than CPUs for them.
  bool crowded;
  // Tells a group on one node from all others. The first rank to need it draws it.
  std::atomic<std::uint64_t> group_id;
  Waits waits;
};

// How many bytes have been put in a ring, and taken from it, since the start.
struct RingCursors {
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  // The bulk slots that the reader has given to the writer empty, as a mask.
  alignas(128) std::atomic<unsigned> empty_bulk_slots;
};

// The memory that the ranks of a group share. Its size depends on the number of ranks alone, and
// all zeros is its initial state. Data passes through four kinds of area:
//   pair slot       one per ordered pair of ranks, for what one rank has for one other
//   broadcast slot  two per rank, for what one rank has for all
//   ring            one per ordered pair of ranks, for messages
//   bulk slot       eight per pair of ranks, for the parts of long messages
// A group that spans nodes has two more, for the handshake that starts each call:
//   eager slot      one per rank, for the payload that it hands to the node's leader
//   table           one, for what the leader has gathered from all nodes
class Segment {
 public:
  static Descriptor make_file(int ranks);

  Segment(const Descriptor& file, int ranks);

  [[nodiscard]] Common& common() const { return *at<Common>(0); }
  [[nodiscard]] Member& member(int rank) const { return at<Member>(layout_.members)[rank]; }

  [[nodiscard]] std::size_t pair_slot_bytes() const { return layout_.pair_slot_bytes; }
  [[nodiscard]] std::byte* pair_slot(int from, int to) const {
    return at<std::byte>(layout_.pair_slots + pair(from, to) * pair_slot_bytes());
  }

  static constexpr std::size_t broadcast_slot_bytes = 128 * kib;
  [[nodiscard]] std::byte* broadcast_slot(int rank, bool second) const {
    return at<std::byte>(layout_.broadcast_slots +
                         (2 * rank + (second ? 1 : 0)) * broadcast_slot_bytes);
  }

  [[nodiscard]] std::size_t ring_bytes() const { return layout_.ring_bytes; }
  [[nodiscard]] std::byte* ring(int from, int to) const {
    return at<std::byte>(layout_.rings + pair(from, to) * ring_bytes());
  }
  [[nodiscard]] RingCursors& cursors(int from, int to) const {
    return at<RingCursors>(layout_.cursors)[pair(from, to)];
  }

  // Each rank of a pair starts with half of the pair's bulk slots, the lower rank with the first
  // half.
  static constexpr int bulk_slots_each = 4;
  [[nodiscard]] std::size_t bulk_slot_bytes() const { return layout_.bulk_slot_bytes; }
  [[nodiscard]] std::byte* bulk_slot(int one, int other, int number) const {
    const auto [low, high] = std::minmax(one, other);
    const std::size_t half = number < bulk_slots_each ? pair(low, high) : pair(high, low);
    return at<std::byte>(layout_.bulk_slots +
                         (half * bulk_slots_each + number % bulk_slots_each) * bulk_slot_bytes());
  }

  static constexpr std::size_t eager_bytes = 68 * kib;
  [[nodiscard]] std::byte* eager_slot(int rank) const {
    return at<std::byte>(layout_.eager_slots + rank * eager_bytes);
  }

  static constexpr std::size_t table_bytes = 8 * mib;
  [[nodiscard]] std::byte* table() const { return at<std::byte>(layout_.table); }

 private:
  struct Layout {
    explicit Layout(std::size_t ranks);
    std::size_t pair_slot_bytes, ring_bytes, bulk_slot_bytes;
    std::size_t members, cursors, pair_slots, broadcast_slots, rings, bulk_slots, eager_slots,
        table, end;
  };

  template <class T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }

  [[nodiscard]] std::size_t pair(int from, int to) const { return from * ranks_ + to; }

  std::size_t ranks_;
  Layout layout_;
  std::shared_ptr<const Mapping> mapping_;
  std::byte* base_;
};

}  // namespace shoal::shm
