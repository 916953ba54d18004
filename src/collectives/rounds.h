#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "collectives/call.h"
#include "collectives/waiter.h"

namespace shoal {

// "its last call was number 7, barrier()". Any thread may ask, about any rank.
std::string describe_last_call(const shm::Node& node, int rank);

// Keeps a node's ranks in step. In a round each rank posts, then waits for the posts of all the
// others. What a rank wrote to shared memory before posting is visible to all after the round.
//
// Every call starts with a round that carries the signatures. It has the same form whatever the
// call, so ranks that disagree still meet in it. One thread at a time may use this class.
class Rounds {
 public:
  Rounds(shm::Node& node, const Waiter& waiter);

  // These apply to the calls that follow. `label` must outlive them.
  void set_terms(Milliseconds timeout, std::string_view label) {
    timeout_ = timeout;
    label_ = label;
  }

  // A call's first round. Returns every rank's signature, or throws if they disagree.
  // `expected` is a cache line that a peer is writing and that will be read next, or null.
  std::span<const Signature> agree(const Call& call, Supply supply, std::size_t longest,
                                   const std::byte* expected = nullptr);

  // One more round of the same call.
  void next();

  [[nodiscard]] std::uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }

 private:
  [[nodiscard]] shm::Post& post_of(int rank) const {
    return node_.segment().member(rank).posts[round_ & 1];
  }
  [[nodiscard]] bool has_arrived(int rank) const {
    return post_of(rank).round.load(std::memory_order_acquire) >= round_;
  }

  void post_and_wait(const std::byte* expected);
  template <class Ready>
  bool sleep_until(const Ready& ready);
  [[nodiscard]] std::optional<Error> find_trouble(bool patrol, Clock::time_point deadline) const;
  [[noreturn]] void explain_mismatch(const Call& call);

  shm::Node& node_;
  const Waiter& waiter_;
  Milliseconds timeout_{};
  std::string_view label_;
  std::uint64_t round_ = 0;
  std::atomic<std::uint64_t> calls_ = 0;
  std::vector<Signature> signatures_;
};

}  // namespace shoal
