#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <optional>

#include "base/clock.h"

namespace shoal::shm {

// What a rank tells one of its groups while its main thread is blocked, in that group or another.
// It is a lease: the rank renews it for as long as it waits, and readers ignore an old one.
struct WaitNotice {
  static constexpr Milliseconds lease{1000};

  [[nodiscard]] bool is_current() const { return Clock::now() - renewed_at < lease; }

  Clock::time_point renewed_at;  // By the clock of the node that holds this copy.
  std::uint64_t wait_id;         // Differs between the rank's waits.
  std::uint64_t reached;         // The last call of this group that it will make meanwhile.
  std::uint64_t group_id;        // The group that it is blocked in.
  std::uint64_t call;            // The collective that it is blocked in, or 0 for a message.
  std::int32_t peer;             // The message's other end, as a rank of that group.
  std::int32_t rank;             // In this group.
  std::array<char, 208> text;    // Describes the wait. It ends at a null, if it has one.
};

// A seqlock, for one writer at a time. A reader that sees any word of a write also sees the odd
// version stored before it, since the words are released and acquired, and so discards the copy.
class WaitNoticeSlot {
 public:
  void write(const WaitNotice& notice) {
    const std::uint64_t version = version_.load(std::memory_order_relaxed);
    version_.store(version + 1, std::memory_order_relaxed);
    const auto words = std::bit_cast<Words>(notice);
    for (std::size_t i = 0; i < words.size(); ++i) {
      words_[i].store(words[i], std::memory_order_release);
    }
    version_.store(version + 2, std::memory_order_release);
  }

  // Nothing, if the notice has lapsed. A writer that is stopped halfway holds nobody up.
  [[nodiscard]] std::optional<WaitNotice> read() const {
    for (int attempt = 0; attempt < 1000; ++attempt) {
      const std::uint64_t version = version_.load(std::memory_order_acquire);
      if (version == 0) break;
      Words words;
      for (std::size_t i = 0; i < words.size(); ++i) {
        words[i] = words_[i].load(std::memory_order_acquire);
      }
      if (version % 2 != 0 || version != version_.load(std::memory_order_relaxed)) continue;
      const auto notice = std::bit_cast<WaitNotice>(words);
      return notice.is_current() ? std::optional(notice) : std::nullopt;
    }
    return std::nullopt;
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(WaitNotice) / sizeof(std::uint64_t)>;

  std::atomic<std::uint64_t> version_;
  std::array<std::atomic<std::uint64_t>, std::tuple_size_v<Words>> words_;
};

// All of a node's share in finding deadlocks, apart from its own ranks' notices.
struct alignas(128) Waits {
  // The number orders nothing: a reader that misses it looks again at its next health check.
  [[nodiscard]] std::uint64_t awaited_call() const {
    return awaited.load(std::memory_order_relaxed);
  }
  void await_call(std::uint64_t number) {
    std::uint64_t seen = awaited_call();
    while (seen < number &&
           !awaited.compare_exchange_weak(seen, number, std::memory_order_relaxed)) {
    }
  }

  // The latest call in which some rank's main thread has been blocked. Only ranks that have not
  // reached it give notice, so a job that merely waits for a slow rank sends none.
  std::atomic<std::uint64_t> awaited;
  // Notices from other nodes, written by the leader. Their number also bounds the traffic.
  std::array<WaitNoticeSlot, 64> remote_notices;
};

}  // namespace shoal::shm
