#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "base/clock.h"
#include "collectives/call.h"

namespace shoal {

class Counters;

// Counts one rank's bytes, time and waiting as its calls run.
//
// Reading the clock twice would slow a short call by a fifth, so only one short call in
// `sample_period` is timed, and it stands for the rest. Waits are timed in every call.
class Meter {
 public:
  // When a timed call began.
  struct Start {
    Clock::time_point time;
    std::uint64_t waited;
    bool is_sample;
  };

  Meter(int rank, int size, bool spans_nodes);

  // These three are for the holder of the turn.

  [[nodiscard]] std::optional<Start> begin(const Call& call) {
    const std::size_t bytes = call.sends.empty() ? count_whole(call) : count_pieces(call);
    const bool is_short = bytes < shortest_timed_;
    if (is_short && --until_sample_ != 0) return std::nullopt;
    return Start{Clock::now(), waited_.get(), is_short};
  }
  void end(const Start& start);
  void charge_call(int peer, Clock::duration wait);

  // These two are for the holder of the mailbox's lock.

  void count_message(bool is_send, int peer, std::size_t bytes) {
    messages_.add(1);
    (is_send ? by_message_[peer].sent : by_message_[peer].received).add(bytes);
  }
  // `wait` is the part of `blocked` before the peer made its side of the message.
  void charge_message(int peer, Clock::duration blocked, Clock::duration wait);

  // Any thread may read. A call under way may be counted in part.
  [[nodiscard]] Counters read(std::uint64_t calls) const;

 private:
  // A prime, so that the samples do not keep falling on the same call of a loop.
  static constexpr int sample_period = 61;

  // One thread at a time writes it, so it needs no locked instruction. It orders nothing else.
  class Counter {
   public:
    void add(std::uint64_t amount) { value_.store(get() + amount, std::memory_order_relaxed); }
    void add(Clock::duration time) { add(std::chrono::nanoseconds(time).count()); }
    [[nodiscard]] std::uint64_t get() const { return value_.load(std::memory_order_relaxed); }

   private:
    std::atomic<std::uint64_t> value_ = 0;
  };

  struct Account {
    Counter sent, received, waited;
  };

  // For a barrier, an all_reduce or a reduce.
  std::size_t count_whole(const Call& call) {
    const std::size_t bytes = call.count * size_of(call.type);
    (call.root < 0        ? with_all_
     : call.root == rank_ ? from_all_
                          : by_call_[call.root].sent)
        .add(bytes);
    return bytes;
  }

  std::size_t count_pieces(const Call& call) {
    const std::size_t width = size_of(call.type);
    std::size_t elements = 0;
    for (std::size_t peer = 0; peer < call.sends.size(); ++peer) {
      by_call_[peer].sent.add(call.sends[peer].count * width);
      by_call_[peer].received.add(call.receives[peer].count * width);
      elements += std::max(call.sends[peer].count, call.receives[peer].count);
    }
    return elements * width;
  }

  int rank_;
  int until_sample_ = sample_period;
  std::size_t shortest_timed_;
  Counter with_all_, from_all_;  // Bytes.
  Counter busy_, waited_;        // The two parts of the collectives' time.
  std::vector<Account> by_call_;

  Counter messages_;
  std::vector<Account> by_message_;
  std::vector<Counter> blocked_;
};

}  // namespace shoal
