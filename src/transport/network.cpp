#include "transport/network.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <array>

#include "base/fail.h"
#include "base/poll.h"
#include "kernels/copy/copy.h"
#include "transport/links.h"

namespace shoal {

using namespace std::chrono_literals;

struct Network::Open {
  explicit Open(const ucx::Route& route) : worker(route), keepalive(route.keepalive) {}

  [[nodiscard]] std::uint64_t tag(int sender, int channel) const {
    return links->token() ^ (static_cast<std::uint64_t>(sender) << 8 | channel);
  }

  ucx::Worker worker;
  ucx::Keepalive keepalive;
  std::optional<Links> links;  // From join() on.
};

template <class T, class Body>
T Network::if_open(T otherwise, const Body& body) {
  const std::lock_guard lock(mutex_);
  if (open_) return body(*open_);
  return otherwise;
}

template <class Body>
void Network::if_open(const Body& body) {
  const std::lock_guard lock(mutex_);
  if (open_) body(*open_);
}

class Network::NetworkPipe final : public Pipe {
 public:
  NetworkPipe(Network& network, int peer) : network_(network), peer_(peer) {}

  [[nodiscard]] std::size_t longest_payload() const override { return 256 * kib; }

  bool write(std::span<const std::byte> header, std::span<const std::byte> payload) override {
    constexpr std::size_t most_unsent = 4;
    return network_.if_open(false, [&](Open& open) {
      if (open.worker.unsent_messages(peer_) >= most_unsent) return false;
      open.links->send_packet(peer_, header, payload);
      network_.traffic_.bytes_sent += header.size() + payload.size();
      ++network_.traffic_.messages_sent;
      if (open.worker.has_unsent_messages()) network_.wake_watchdog();
      return true;
    });
  }

  bool open_next() override {
    packet_ = network_.if_open(std::optional<ucx::Bytes>(),
                               [&](Open& open) { return open.links->take_packet(peer_); });
    if (packet_) unread_ = std::span(*packet_).subspan(Links::packet_offset);
    return packet_.has_value();
  }

  void read(std::span<std::byte> to) override {
    if (to.size() > unread_.size()) return network_.node_.report_damage(peer_);
    kernels::copy(to.data(), unread_.data(), to.size());
    unread_ = unread_.subspan(to.size());
  }

  void release() override { packet_.reset(); }
  void alert_peer() override {}

 private:
  Network& network_;
  int peer_;
  std::optional<ucx::Bytes> packet_;
  std::span<const std::byte> unread_;
};

Network::WatchdogScope::WatchdogScope(Network* network) : network_(network) {
  if (network_ == nullptr) return;
  const std::lock_guard lock(network_->mutex_);
  ++network_->sleepers_;
  network_->wake_watchdog();
}

Network::WatchdogScope::~WatchdogScope() {
  if (network_ == nullptr) return;
  const std::lock_guard lock(network_->mutex_);
  --network_->sleepers_;
}

Network::Network(shm::Node& node, ucx::Route route)
    : node_(node),
      route_(std::move(route)),
      watchdog_event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      open_(std::make_unique<Open>(route_)) {
  if (!watchdog_event_) fail_system("make an event descriptor");
}

Network::~Network() {
  shut_down();
}

Contact Network::contact() {
  return if_open(Contact(), [](Open& open) {
    return Contact{open.worker.address(), open.keepalive.address(), ""};
  });
}

std::string Network::join(std::vector<Contact> contacts, std::function<LastCall(int)> last_call,
                          Milliseconds timeout, const std::function<void()>& check_health) {
  const RankMap& rank_map = node_.rank_map();
  std::set<int> awaited;
  for (int steps = 1; steps < rank_map.nodes() && node_.rank() == 0; steps *= 2) {
    awaited.insert(
        {rank_map.leader(rank_map.node_at(steps)), rank_map.leader(rank_map.node_at(-steps))});
  }
  if_open([&](Open& open) {
    open.links.emplace(node_, open.worker, open.keepalive, std::move(contacts),
                       std::move(last_call));
    for (const int peer : awaited) open.links->open(peer);
  });
  node_.send_heartbeat();
  watchdog_ = std::thread([this] { watch(); });

  const WatchdogScope watchdog(this);
  std::string problem;
  const auto deadline = deadline_after(timeout);
  const auto is_settled = [&] {
    node_.throw_if_failed();
    return if_open(true, [&](Open& open) {
      std::erase_if(awaited, [&](int peer) { return open.worker.has_answered(peer); });
      for (const int peer : awaited) {
        if (!open.links->is_broken(peer) && Clock::now() < deadline) continue;
        problem = open.links->describe_unreachable(peer);
        return true;
      }
      return awaited.empty();
    });
  };
  while (!node_.message_event().sleep_unless(is_settled, health_check_interval)) check_health();
  return problem;
}

std::uint64_t Network::token() {
  return if_open(std::uint64_t{0}, [](Open& open) { return open.links->token(); });
}

void Network::shut_down() {
  const std::lock_guard joining(watchdog_mutex_);
  if_open([&](Open&) { must_close_ = true; });
  eventfd_write(watchdog_event_.get(), 1);
  if (watchdog_.joinable()) watchdog_.join();
}

std::span<std::byte> Network::staging(std::size_t bytes) {
  if (staging_.size() < bytes) {
    Mapping larger = Mapping::anonymous(bytes);
    if_open([&](Open& open) { open.worker.pin({larger.data(), bytes}); });
    staging_ = std::move(larger);
  }
  return {staging_.data(), bytes};
}

void Network::send(int batch, int peer, int channel, std::span<const std::byte> data,
                   bool acknowledged) {
  if_open([&](Open& open) {
    open.links->open(peer);
    open.worker.send(batch, peer, open.tag(node_.rank_map().rank(), channel), data, acknowledged);
    has_transfers_.store(open.worker.transfers() != 0, std::memory_order_relaxed);
    traffic_.bytes_sent += data.size();
    ++traffic_.messages_sent;
  });
}

void Network::receive(int batch, int peer, int channel, std::span<std::byte> room) {
  if_open([&](Open& open) {
    open.links->open(peer);
    open.worker.receive(batch, peer, open.tag(peer, channel), room);
    has_transfers_.store(open.worker.transfers() != 0, std::memory_order_relaxed);
  });
}

// Needs the lock and an open network.
bool Network::advance() {
  if (!open_->worker.progress()) return false;
  open_->links->read();
  node_.message_event().notify_all();
  return true;
}

Network::Status Network::poll(int batch) {
  return if_open(Status::waiting, [&](Open& open) {
    was_polled_ = true;
    if (!open.worker.is_done(batch)) {
      if (!advance()) return Status::waiting;
      if (!open.worker.is_done(batch)) return Status::moving;
    }
    has_transfers_.store(open.worker.transfers() != 0, std::memory_order_relaxed);
    return Status::done;
  });
}

bool Network::progress() {
  return if_open(false, [&](Open&) {
    was_polled_ = true;
    return advance();
  });
}

// Needs the lock.
void Network::wake_watchdog() {
  if (!std::exchange(is_watching_, true)) eventfd_write(watchdog_event_.get(), 1);
}

// While callers poll, the watchdog stays away from the network: each packet would wake it, and
// take a core from the caller that is waiting for that packet.
void Network::watch() {
  pthread_setname_np(pthread_self(), "shoal-network");
  std::unique_lock lock(mutex_);
  for (HealthCheckTimer clock; !must_close_ && !node_.has_failed();) {
    const bool moved = advance();
    if (clock.is_due()) {
      node_.send_heartbeat();
      open_->links->send_heartbeats();
      open_->links->relay_waits();
      open_->links->check_keepalive();
      if (is_started_) open_->links->check_health();
    }
    if (node_.has_failed()) break;
    is_watching_ = sleepers_ != 0 || node_.is_crowded() || open_->worker.has_unsent_messages() ||
                   !std::exchange(was_polled_, false);
    await_event(is_watching_, is_watching_ && moved ? 0ms : health_check_interval, lock);
  }
  close_links();
  node_.message_event().notify_all();
}

void Network::await_event(bool of_network, Milliseconds limit, std::unique_lock<std::mutex>& lock) {
  if (of_network && limit != 0ms && !open_->worker.arm()) limit = 0ms;
  const std::array descriptors{watchdog_event_.get(), of_network ? open_->worker.descriptor() : -1};
  lock.unlock();
  if (limit != 0ms) {
    await_input(descriptors, limit);
    eventfd_t count = 0;
    eventfd_read(watchdog_event_.get(), &count);
  }
  lock.lock();
}

// An acknowledgement proves that the peer has all that we sent, which closing a socket might
// discard.
void Network::close_links() {
  // A process closes its groups one after another, and waits long for a silent host only once.
  static std::atomic<Clock::time_point> hurries_until{};
  const bool hurries = node_.has_failed() || !is_started_ || Clock::now() < hurries_until.load();
  const auto deadline = deadline_after(hurries ? 500ms : 10s);
  while (!open_->links->take_leave() && Clock::now() < deadline) {
    node_.send_heartbeat();
    if (!advance() && open_->worker.arm()) {
      await_input(std::array{open_->worker.descriptor()}, 10ms);
    }
  }
  if (!hurries && Clock::now() >= deadline) hurries_until = deadline_after(10s);
  traffic_.connections = open_->links->count();
  open_.reset();
}

std::optional<Error> Network::find_absence(int batch, std::uint64_t number,
                                           const std::string& call) {
  std::optional<Error> absence;
  if_open([&](Open& open) {
    for (const int peer : open.worker.peers_in(batch)) {
      if (!absence) absence = open.links->find_absence(peer, number, call);
    }
  });
  return absence;
}

void Network::time_out(std::uint64_t number, const std::string& headline,
                       const std::vector<int>& suspects) {
  if_open([&](Open& open) { open.links->query_stall(number, headline); });
  const WatchdogScope watchdog(this);
  // Long enough for a link that went silent just now to count as such.
  const auto deadline = deadline_after(2s);
  while (!node_.has_failed() && Clock::now() < deadline) {
    node_.message_event().sleep_unless([&] { return node_.has_failed(); }, health_check_interval);
  }
  std::string text = headline;
  for (const int rank : std::set(suspects.begin(), suspects.end())) {
    text += std::format("\n  {}: it is in the call, but too slow", node_.rank_map().name_of(rank));
  }
  node_.raise({ErrorKind::timeout, text});
}

std::vector<int> Network::peers_in(int batch) {
  return if_open(std::vector<int>(), [&](Open& open) { return open.worker.peers_in(batch); });
}

bool Network::is_gone(int peer) {
  return if_open(false, [&](Open& open) { return open.links->is_gone(peer); });
}

std::string Network::describe_last_call(int peer) {
  return if_open(LastCall().text, [&](Open& open) { return open.links->last_call(peer).text; });
}

std::string Network::transport_to(int peer) {
  return if_open(std::string("none"), [&](Open& open) {
    open.links->open(peer);
    return open.worker.transport_to(peer);
  });
}

std::unique_ptr<Pipe> Network::pipe_to(int peer) {
  return std::make_unique<NetworkPipe>(*this, peer);
}

std::vector<int> Network::writers() {
  return if_open(std::vector<int>(), [](Open& open) {
    return std::vector(open.links->writers().begin(), open.links->writers().end());
  });
}

void Network::count_round() {
  const std::lock_guard lock(mutex_);
  ++traffic_.rounds;
}

Traffic Network::traffic() {
  const std::lock_guard lock(mutex_);
  if (open_) traffic_.connections = open_->links->count();
  return traffic_;
}

}  // namespace shoal
