#pragma once

#include "collectives/p2p/mailbox.h"
#include "collectives/progress/progress_thread.h"
#include "collectives/progress/waiter.h"

namespace shoal {

// Keeps a rank's Mailbox moving. Threads that wait for a transfer do the work, and the pool does it
// while nobody waits. Any thread may use this class.
class MessageProgress {
 public:
  MessageProgress(shm::Node& node, Network* network, ThreadPool& pool, const Waiter& waiter,
                  Meter& meter, const std::atomic<Milliseconds>& timeout);

  // `owner` is what keeps this object alive. Unless `in_background`, the caller must wait.
  std::shared_ptr<Operation> start(bool is_send, Output data, int peer, int tag,
                                   const std::shared_ptr<void>& owner, bool in_background);

  // For a rank that is leaving. Returns whether all sends ended by the deadline. Meanwhile it
  // refuses messages that it has no receive for, or ranks could wait for each other to leave.
  bool wait_for_sends(Clock::time_point deadline);

  // Ends every transfer, now and later, with `reason`.
  void close(const Error& reason);

 private:
  struct Message;

  std::optional<DeadlockWatch::Message> describe_if_unmet(const Message& message);
  bool wait_for(Message& message, std::optional<Clock::time_point> deadline);
  template <class Finished, class CheckHealth>
  void drive(const Finished& finished, const CheckHealth& check_health);
  bool step();
  [[nodiscard]] bool is_gone(int peer) const;
  void cancel_for_lost_peers();
  void cancel_all(const Error& reason);
  bool is_unattended();
  void keep_moving(const std::shared_ptr<void>& owner);

  shm::Node& node_;
  const RankMap& rank_map_;
  Network* network_;
  ThreadPool& pool_;
  const Waiter& waiter_;
  Meter& meter_;
  const std::atomic<Milliseconds>& timeout_;

  std::mutex mutex_;
  std::optional<Mailbox> mailbox_;  // Made on first use.
  std::optional<Error> closed_;
  int waiting_threads_ = 0;
  ProgressThread progress_thread_;
};

}  // namespace shoal
