#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "collectives/call.h"
#include "collectives/progress/waiter.h"
#include "collectives/stats/straggler_detector.h"

namespace shoal {

// "the last call it reached is call 7, barrier()". Any thread may ask, about any local rank.
LastCall last_call_of(const shm::Node& node, int rank);

// "barrier(), call 7", for this rank. Any thread may ask.
std::string describe_last_call(const shm::Node& node);

// Keeps a node's ranks in step. In a round each rank posts, then waits for the posts of all the
// others. What a rank wrote to shared memory before posting is visible to all after the round.
//
// Every call starts with a round that carries the signatures. It has the same form whatever the
// call, so ranks that disagree still meet in it. One thread at a time may use this class.
class Rounds {
 public:
  // `network` is null if the group has one node.
  Rounds(shm::Node& node, Network* network, const Waiter& waiter, Meter& meter);

  // These apply to the calls that follow. `label` must outlive them.
  void set_terms(Milliseconds timeout, std::string_view label) {
    timeout_ = timeout;
    label_ = label;
  }

  // A call's first round. Returns every rank's signature, or throws if they disagree.
  // `expected` is a cache line that a peer is writing and that will be read next, or null.
  //
  // In a group that spans nodes, this starts the node's part of the call that open() has started.
  std::span<const Signature> agree(const Call& call, Supply supply, std::size_t longest,
                                   const std::byte* expected = nullptr);

  // The first round of a call that spans nodes. Returns the node's signatures, unchecked.
  std::span<const Signature> open(const Call& call, Supply supply, std::size_t longest,
                                  double factor);

  // For right after open(): when this rank came to the call, and who came last on its node.
  [[nodiscard]] Clock::time_point opened_at() const { return opened_at_; }
  [[nodiscard]] StragglerDetector::Arrival last_arrival() const {
    return stragglers_.last_stamped(round_);
  }

  [[nodiscard]] Meter& meter() const { return meter_; }

  // One more round of the same call.
  void next();

  // Waits for a batch of the call's transfers, on the same terms as for a round.
  void await(int batch) const;

  // `texts` describes each rank's call.
  [[noreturn]] void raise_mismatch(std::span<const std::string> texts) const;

  [[nodiscard]] std::string_view label() const { return label_; }

  [[nodiscard]] std::uint64_t calls() const { return calls_.load(std::memory_order_relaxed); }

 private:
  [[nodiscard]] shm::Post& post_of(int rank) const {
    return node_.segment().member(rank).posts[round_ & 1];
  }
  [[nodiscard]] bool has_arrived(int rank) const {
    return post_of(rank).round.load(std::memory_order_acquire) >= round_;
  }

  void begin(const Call& call);
  void exchange_signatures(Supply supply, std::size_t longest, double factor,
                           const std::byte* expected);
  [[nodiscard]] bool has_transfers() const {
    return network_ != nullptr && network_->has_transfers();
  }
  [[nodiscard]] std::string describe_this_call() const;
  [[nodiscard]] std::string describe_timeout() const;
  void post_and_wait(const std::byte* expected);
  template <class Ready>
  bool sleep_until(const Ready& ready);
  [[nodiscard]] std::optional<Error> find_trouble(bool is_check_due,
                                                  Clock::time_point deadline) const;
  [[noreturn]] void explain_mismatch(const Call& call);

  shm::Node& node_;
  Network* network_;
  const Waiter& waiter_;
  Meter& meter_;
  StragglerDetector stragglers_{node_, meter_};
  Clock::time_point opened_at_;
  Milliseconds timeout_{};
  std::string_view label_;
  std::uint64_t round_ = 0;
  std::atomic<std::uint64_t> calls_ = 0;
  std::vector<Signature> signatures_;
  Signature previous_{};  // Across nodes, of the call before this one.
};

}  // namespace shoal
