#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shoal/traffic.h"
#include "transport/pipe.h"
#include "transport/shm/node.h"
#include "transport/ucx/route.h"

namespace shoal {

// How far a rank has come.
struct LastCall {
  std::uint64_t number = 0;
  std::string text = "nothing has been heard from it";
};

// Where a rank can be reached.
struct Contact {
  std::string address;  // Its worker's.
  std::string keepalive_address;
  std::string place;  // For messages: "node7, 10.0.0.7 on eth0".
};

// One rank's way to the other nodes of a group. Any thread may use it.
//
// Threads that wait for the network poll it themselves. A watchdog thread takes over while they
// sleep or are away, and notifies the rank's message event when something has happened. It also
// keeps the links alive, and closes them when the group fails.
class Network {
 public:
  // The watchdog stands in for as long as this lives. Takes null for no network.
  class WatchdogScope {
   public:
    explicit WatchdogScope(Network* network);
    WatchdogScope(const WatchdogScope&) = delete;
    WatchdogScope& operator=(const WatchdogScope&) = delete;
    ~WatchdogScope();

   private:
    Network* network_;
  };

  Network(shm::Node& node, ucx::Route route);
  ~Network();

  [[nodiscard]] const ucx::Route& route() const { return route_; }
  // With no place.
  [[nodiscard]] Contact contact();

  // Links this rank, if it leads its node, to the leaders 1, 2, 4... nodes away on either side.
  // Returns what went wrong, or nothing. `check_health` is called while it waits.
  std::string join(std::vector<Contact> contacts, std::function<LastCall(int)> last_call,
                   Milliseconds timeout, const std::function<void()>& check_health);
  // The same on all ranks of this group, and on no other. Only after join().
  [[nodiscard]] std::uint64_t token();
  // From now on, a broken link fails the group.
  void start() { is_started_ = true; }

  // Returns when the links are closed, and no transfer will touch memory again.
  void shut_down();

  // The memory that transfers use without a copy. Asking for more invalidates it.
  std::span<std::byte> staging(std::size_t bytes);

  // Transfers are started in one of 32 batches. Those with the same sender and `channel`, of which
  // there are 256, match in order. An `acknowledged` one is done only once it has been matched.
  void send(int batch, int peer, int channel, std::span<const std::byte> data, bool acknowledged);
  void receive(int batch, int peer, int channel, std::span<std::byte> room);

  enum class Status { done, moving, waiting };
  Status poll(int batch);
  // Returns whether anything happened.
  bool progress();
  [[nodiscard]] bool has_transfers() const {
    return has_transfers_.load(std::memory_order_relaxed);
  }

  // The error for a `call` whose batch waits for a rank that is gone, if it does.
  std::optional<Error> find_absence(int batch, std::uint64_t number, const std::string& call);
  // Finds out who keeps call `number` waiting, and fails the group. `suspects` are named if nobody
  // knows better.
  [[noreturn]] void time_out(std::uint64_t number, const std::string& headline,
                             const std::vector<int>& suspects);
  std::vector<int> peers_in(int batch);

  // These connect to `peer` if need be.
  bool is_gone(int peer);
  std::string describe_last_call(int peer);
  std::string transport_to(int peer);
  std::unique_ptr<Pipe> pipe_to(int peer);

  // The ranks whose pipes have something to read.
  std::vector<int> writers();

  void count_round();
  Traffic traffic();

 private:
  struct Open;
  class NetworkPipe;

  // Returns `body(open)` under the lock, or `otherwise` if the network has shut down.
  template <class T, class Body>
  T if_open(T otherwise, const Body& body);
  template <class Body>
  void if_open(const Body& body);

  bool advance();
  void wake_watchdog();
  void watch();
  void close_links();
  void await_event(bool of_network, Milliseconds limit, std::unique_lock<std::mutex>& lock);

  shm::Node& node_;
  ucx::Route route_;
  Mapping staging_;
  Descriptor watchdog_event_;
  std::atomic<bool> is_started_ = false;
  std::atomic<bool> has_transfers_ = false;

  std::mutex mutex_;
  std::unique_ptr<Open> open_;
  Traffic traffic_;
  int sleepers_ = 0;
  bool was_polled_ = false;  // By a caller, since the watchdog last looked.
  bool is_watching_ = false;
  bool must_close_ = false;

  std::mutex watchdog_mutex_;
  std::thread watchdog_;
};

}  // namespace shoal
