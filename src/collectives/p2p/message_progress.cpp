#include "collectives/p2p/message_progress.h"

#include <format>

#include "collectives/node/rounds.h"
#include "shoal/communicator.h"

namespace shoal {

struct MessageProgress::Message final : Transfer {
  Message(MessageProgress& message_progress, std::shared_ptr<void> owner)
      : message_progress(message_progress), owner(std::move(owner)) {}

  bool wait(std::optional<Clock::time_point> deadline) override {
    return message_progress.wait_for(*this, deadline);
  }

  void hurry() override { message_progress.progress_thread_.hurry(); }

  // A receive from any rank saves up its time until there is one to charge. Needs the lock.
  void charge(Clock::duration more_blocked, Clock::duration more_wait) {
    blocked += more_blocked;
    waited += more_wait;
    if (peer == any_source) return;
    message_progress.meter_.charge_message(peer, std::exchange(blocked, {}),
                                           std::exchange(waited, {}));
  }

  MessageProgress& message_progress;
  std::shared_ptr<void> owner;
  Clock::duration blocked{};
  Clock::duration waited{};
};

MessageProgress::MessageProgress(shm::Node& node, Network* network, ThreadPool& pool,
                                 const Waiter& waiter, Meter& meter,
                                 const std::atomic<Milliseconds>& timeout)
    : node_(node),
      rank_map_(node.rank_map()),
      network_(network),
      pool_(pool),
      waiter_(waiter),
      meter_(meter),
      timeout_(timeout),
      progress_thread_(pool, ProgressThread::Start::after_a_nap,
                       [this] { drive([this] { return !is_unattended(); }, [] {}); }) {}

std::shared_ptr<Operation> MessageProgress::start(bool is_send, Output data, int peer, int tag,
                                                  const std::shared_ptr<void>& owner,
                                                  bool in_background) {
  auto message = std::make_shared<Message>(*this, owner);
  message->is_send = is_send;
  message->peer = peer;
  message->tag = tag;
  message->data = data;
  {
    const std::lock_guard lock(mutex_);
    if (closed_) throw Error(*closed_);
    if (!mailbox_) mailbox_.emplace(node_, network_, pool_, meter_);
    mailbox_->post(message);
  }
  step();
  if (in_background) keep_moving(owner);
  return message;
}

bool MessageProgress::step() {
  const std::lock_guard lock(mutex_);
  if (closed_) return false;
  const bool progressed = mailbox_->progress();
  if (node_.has_failed()) cancel_all(node_.failure());
  return progressed;
}

void MessageProgress::cancel_all(const Error& reason) {
  mailbox_->cancel([&](const Transfer&) { return reason; });
}

template <class Finished, class CheckHealth>
void MessageProgress::drive(const Finished& finished, const CheckHealth& check_health) {
  const bool has_network = network_ != nullptr;
  const auto ready = [&] { return step() || finished(); };
  for (HealthCheckTimer clock; !finished();) {
    if (!waiter_.spin(ready, has_network))
      waiter_.sleep_unless(node_.message_event(), ready, has_network);
    if (!clock.is_due()) continue;
    cancel_for_lost_peers();
    check_health();
  }
}

// Asking about a rank on another node connects to it, so for any_source we stop at the first that
// is still there.
bool MessageProgress::is_gone(int peer) const {
  if (peer != any_source) {
    return rank_map_.is_local(peer) ? node_.has_left(rank_map_.local_rank(peer))
                                    : network_->is_gone(peer);
  }
  for (int position = 0; position < rank_map_.size(); ++position) {
    const int other = rank_map_.in_queue(rank_map_.node(), position);
    if (other != rank_map_.rank() && !is_gone(other)) return false;
  }
  return rank_map_.size() > 1;
}

// What a peer wrote before it went still counts, so we note who is gone, then read, then cancel.
void MessageProgress::cancel_for_lost_peers() {
  std::unique_lock lock(mutex_);
  std::set<int> gone = mailbox_ ? mailbox_->awaited() : std::set<int>();
  lock.unlock();
  if (gone.empty()) return;
  const auto death = node_.find_death();
  std::erase_if(gone, [&](int peer) { return !is_gone(peer); });
  if (!death && gone.empty()) return;
  while (step()) {
  }

  lock.lock();
  if (death && mailbox_->unfinished() != 0) {
    node_.report(*death);
    return cancel_all(node_.failure());
  }
  mailbox_->cancel([&](const Transfer& transfer) -> std::optional<Error> {
    if (!gone.contains(transfer.peer)) return std::nullopt;
    return transfer.abandoned(rank_map_);
  });
}

std::optional<DeadlockWatch::Message> MessageProgress::describe_if_unmet(const Message& message) {
  const std::lock_guard lock(mutex_);
  if (message.is_done() || message.is_met.load(std::memory_order_relaxed)) return std::nullopt;
  const bool has_one_source = message.peer == any_source && rank_map_.size() == 2;
  return DeadlockWatch::Message{has_one_source ? 1 - rank_map_.rank() : message.peer,
                                message.describe()};
}

// The timeout runs only while somebody waits: a receive may be posted long before it is needed.
bool MessageProgress::wait_for(Message& message, std::optional<Clock::time_point> deadline) {
  const Milliseconds timeout = timeout_;
  const auto start = Clock::now();
  const auto give_up = deadline_after(timeout, start);
  DeadlockWatch watch = waiter_.watch();
  const auto check_health = [&] {
    const auto unmet = deadline ? std::nullopt : describe_if_unmet(message);
    unmet ? watch.check(*unmet) : watch.check_interrupt();
    const std::lock_guard lock(mutex_);
    if (deadline || message.is_done() || Clock::now() < give_up) return;
    std::string text =
        std::format("timed out after {:g} s in group \"{}\", on {}, in {}", seconds_in(timeout),
                    node_.group_name(), node_.name_of(node_.rank()), message.describe());
    if (message.peer != any_source) {
      text += std::format(", waiting for\n  {}: {}", rank_map_.name_of(message.peer),
                          rank_map_.is_local(message.peer)
                              ? last_call_of(node_, rank_map_.local_rank(message.peer)).text
                              : network_->describe_last_call(message.peer));
    }
    node_.report({ErrorKind::timeout, text});
  };
  std::optional<Clock::time_point> met_at;
  if (message.is_met.load(std::memory_order_relaxed)) met_at = start;
  const auto finished = [&] {
    if (message.is_done()) return true;
    if (!met_at && message.is_met.load(std::memory_order_relaxed)) met_at = Clock::now();
    return deadline && Clock::now() >= *deadline;
  };
  const auto stop_waiting = [&] {
    const auto end = Clock::now();
    const std::lock_guard lock(mutex_);
    --waiting_threads_;
    message.charge(end - start, met_at.value_or(end) - start);
  };

  {
    const std::lock_guard lock(mutex_);
    ++waiting_threads_;
  }
  try {
    drive(finished, check_health);
  } catch (...) {
    stop_waiting();
    step();  // The group has failed, so this ends the transfers and frees their buffers.
    throw;
  }
  stop_waiting();
  keep_moving(message.owner);
  return message.is_done();
}

bool MessageProgress::is_unattended() {
  const std::lock_guard lock(mutex_);
  return mailbox_->unfinished() != 0 && waiting_threads_ == 0;
}

void MessageProgress::keep_moving(const std::shared_ptr<void>& owner) {
  if (is_unattended()) progress_thread_.call(owner);
}

bool MessageProgress::wait_for_sends(Clock::time_point deadline) {
  {
    const std::lock_guard lock(mutex_);
    if (mailbox_) mailbox_->stop_receiving();
  }
  const auto sent = [&] {
    const std::lock_guard lock(mutex_);
    return !mailbox_ || mailbox_->unfinished_sends() == 0;
  };
  DeadlockWatch watch = waiter_.watch();
  drive([&] { return sent() || Clock::now() >= deadline; }, [&] { watch.check_interrupt(); });
  return sent();
}

void MessageProgress::close(const Error& reason) {
  const std::lock_guard lock(mutex_);
  closed_ = reason;
  if (mailbox_) cancel_all(reason);
}

}  // namespace shoal
