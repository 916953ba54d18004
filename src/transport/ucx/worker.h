#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "transport/ucx/fork_guard.h"
#include "transport/ucx/library.h"

namespace shoal::ucx {

using Bytes = std::vector<std::byte>;

// A UCX worker and its connections. It carries two things: transfers, which match by tag and go
// from one caller's memory to another's, and messages, which it keeps until they are collected. No
// call blocks, and it needs a lock around it.
class Worker {
 public:
  // Transfers are started in a batch, and waited for together.
  static constexpr int batches = 32;

  // After this many workers that could not be destroyed, the process makes no more for RDMA.
  static constexpr int most_abandoned = 16;

  struct Loss {
    int peer;
    std::string reason;
  };

  explicit Worker(const Route& route);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  // Cancels everything. No memory that was given to a transfer is used afterwards.
  ~Worker();

  [[nodiscard]] std::string address() const;

  // A peer must be connected before anything is sent to it. A failure shows up as a loss.
  void connect(int peer, const std::string& address);
  void mark_answered(int peer) { connections_.at(peer).has_answered = true; }
  [[nodiscard]] bool has_answered(int peer) const { return connections_.at(peer).has_answered; }
  // Such as "tcp/eth0".
  [[nodiscard]] std::string transport_to(int peer) const;

  // Registers the memory that transfers may use without a copy, in place of any earlier.
  void pin(std::span<std::byte> memory);

  // If `acknowledged`, it is done only when a receive has matched it.
  void send(int batch, int peer, std::uint64_t tag, std::span<const std::byte> data,
            bool acknowledged);
  // `room` may be longer than what comes.
  void receive(int batch, int peer, std::uint64_t tag, std::span<std::byte> room);
  // A batch with a transfer that has failed is never done.
  bool is_done(int batch);
  [[nodiscard]] std::vector<int> peers_in(int batch) const;
  [[nodiscard]] std::size_t transfers() const { return transfers_; }

  void post(int peer, Bytes message);
  [[nodiscard]] std::size_t unsent_messages(int peer) const;
  [[nodiscard]] bool has_unsent_messages() const { return !unsent_.empty(); }

  // Returns whether anything happened.
  bool progress();
  std::vector<Bytes> collect_messages() { return std::exchange(messages_, {}); }
  std::vector<Loss> collect_losses() { return std::exchange(losses_, {}); }

  // Makes descriptor() readable when there is next something for progress() to do. False if there
  // is already.
  [[nodiscard]] bool arm() const;
  [[nodiscard]] int descriptor() const { return descriptor_; }

 private:
  struct Connection {
    Worker* worker;
    int peer;
    ucp_ep_h endpoint = nullptr;
    bool has_answered = false;
  };

  struct Transfer {
    void* request;  // Null once it has failed.
    int peer;
    bool is_receive;
  };

  struct UnsentMessage {
    void* request;
    Bytes bytes;
  };

  [[nodiscard]] ucp_request_param_t params_for(std::span<const std::byte> memory) const;
  void track(int batch, int peer, bool is_receive, void* result);
  void lose(int peer, ucs_status_t status);
  void release_sent_messages();

  const Library& api_ = Library::get();
  std::shared_ptr<const Context> context_;
  ucp_worker_h handle_;
  int descriptor_ = -1;
  std::optional<ForkGuard> fork_guard_;
  std::map<int, Connection> connections_;
  std::span<std::byte> pinned_;
  ucp_mem_h registration_ = nullptr;

  std::vector<std::vector<Transfer>> batches_{batches};
  std::size_t transfers_ = 0;
  std::map<int, std::deque<UnsentMessage>> unsent_;
  std::vector<Bytes> messages_;
  std::vector<Loss> losses_;
};

}  // namespace shoal::ucx
