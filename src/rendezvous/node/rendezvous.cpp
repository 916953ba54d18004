#include "rendezvous/node/rendezvous.h"

#include <format>
#include <limits>
#include <map>
#include <sstream>

#include "base/fail.h"
#include "base/join.h"
#include "base/poll.h"
#include "host/cpus.h"
#include "rendezvous/node/channel.h"

namespace shoal::shm {
namespace {

constexpr const char* leader_address_key = "shoal-leader-address";
constexpr const char* no_leader_address = "closed";

struct LeaderAddress {
  void publish(Store& store) const {
    store.set(leader_address_key, std::format("{} {} {} {} {} {:d}", SHOAL_VERSION, socket, secret,
                                              heap_id, label, is_discovery));
  }

  static std::optional<LeaderAddress> find(Store& store) {
    const std::string text = store.find(leader_address_key).value_or(no_leader_address);
    if (text == no_leader_address) return std::nullopt;
    LeaderAddress parsed{};
    std::string version;
    std::istringstream(text) >> version >> parsed.socket >> parsed.secret >> parsed.heap_id >>
        parsed.label >> parsed.is_discovery;
    if (version != SHOAL_VERSION) {
      fail(ErrorKind::mismatch, "rank 0 runs Shoal {} and this rank {}", version, SHOAL_VERSION);
    }
    return parsed;
  }

  [[nodiscard]] std::string unreachable_key() const { return socket + "-unreachable"; }

  std::string socket;
  std::uint64_t secret;
  std::uint64_t heap_id;
  int label;
  bool is_discovery;
};

// A follower's first packet, with its heap attached. It later sends the same again to say "ready".
struct Hello {
  static Hello mine(const Rendezvous& rendezvous, std::uint64_t secret) {
    return {secret,
            Heap::mine().id(),
            host::cpu_quota().value_or(std::numeric_limits<double>::infinity()),
            host::allowed_cpus(),
            rendezvous.rank,
            rendezvous.size,
            getpid(),
            0};
  }

  std::uint64_t secret;
  std::uint64_t heap_id;
  double cpu_quota;
  host::CpuSet cpus;
  int rank;
  int size;
  int pid;
  int padding;
};

// The leader's packets: each heap, the segment, then "go"; or a refusal at any point.
struct Reply {
  enum class Kind { heap, segment, go, refusal } kind;
  ErrorKind error_kind;
  std::uint64_t heap_id;
  FixedString error;
};

// The parts of meeting that leader and followers share.
class Participant {
 protected:
  Participant(const Rendezvous& rendezvous, Store& store)
      : rendezvous_(rendezvous), store_(store) {}

  // Sleeps a little. `awaited` names who is missing, for the timeout's message.
  void idle(std::span<const int> descriptors, const std::string& awaited) {
    if (Clock::now() > deadline_) {
      fail(ErrorKind::timeout, "{} did not join group \"{}\" within {:g} s", awaited,
           rendezvous_.group_name, seconds_in(rendezvous_.timeout));
    }
    await_input(descriptors, nap_);
    nap_ = std::min(2 * nap_, Milliseconds(16));
    rendezvous_.check_health(is_ready_);
  }

  [[nodiscard]] std::string name_of(int rank) const {
    return std::format("rank {}", rendezvous_.members.empty() ? rank : rendezvous_.members[rank]);
  }

  [[noreturn]] void lost(int rank) const {
    fail(ErrorKind::peer_lost, "{} died or gave up while group \"{}\" was forming", name_of(rank),
         rendezvous_.group_name);
  }

  // False if the other end has closed.
  template <class Packet>
  bool send(const Channel& channel, int rank, const Packet& packet, int file = -1) {
    Channel::Status status{};
    while ((status = channel.send(std::as_bytes(std::span(&packet, 1)), file)) ==
           Channel::Status::not_yet) {
      idle({}, name_of(rank));
    }
    return status == Channel::Status::done;
  }

  template <class Packet>
  Packet receive(const Channel& channel, int rank, Descriptor& file) {
    for (Packet packet{};;) {
      const auto status = channel.receive(std::as_writable_bytes(std::span(&packet, 1)), file);
      if (status == Channel::Status::done) return packet;
      if (status == Channel::Status::closed) lost(rank);
      idle(std::array{channel.descriptor()}, name_of(rank));
    }
  }

  [[nodiscard]] Membership membership(Segment segment) const {
    Membership joined{std::move(segment), {}};
    for (int rank = 0; rank < rendezvous_.size; ++rank) {
      joined.peers.push_back(peers_.at(joined.segment.member(rank).heap_id));
    }
    return joined;
  }

  const Rendezvous& rendezvous_;
  Store& store_;
  Clock::time_point deadline_ = deadline_after(rendezvous_.timeout);
  std::map<std::uint64_t, std::shared_ptr<Peer>> peers_ = {
      {Heap::mine().id(), Peer::adopt(Heap::mine().id(), {})}};
  bool is_ready_ = false;

 private:
  Milliseconds nap_{1};
};

class Leader : Participant {
 public:
  Leader(const Rendezvous& rendezvous, Store& store) : Participant(rendezvous, store) {
    hellos_.emplace(0, Hello::mine(rendezvous, 0));
  }

  Meeting meet() {
    try {
      if (auto discovery = rendezvous_.size > 1 ? gather_followers() : std::nullopt)
        return {{}, *discovery};
      const Descriptor file = Segment::make_file(rendezvous_.size);
      Segment segment(file, rendezvous_.size);
      describe_members(segment);
      for (const auto& [rank, channel] : followers_) equip(rank, channel, file);
      // A follower that dies from here on is found by the group's first call.
      for (const auto& [rank, channel] : followers_) send(channel, rank, reply(Reply::Kind::go));
      return {membership(std::move(segment)), ""};
    } catch (const Error& error) {
      Reply refusal = reply(Reply::Kind::refusal);
      refusal.error_kind = error.kind();
      refusal.error.set(error.message());
      const auto packet = std::as_bytes(std::span(&refusal, 1));
      for (const auto& follower : followers_) (void)follower.second.send(packet, -1);
      for (const Channel& stranger : strangers_) (void)stranger.send(packet, -1);
      throw;
    }
  }

 private:
  static Reply reply(Reply::Kind kind, std::uint64_t heap_id = 0) {
    return {kind, ErrorKind::system, heap_id, {}};
  }

  // Returns the name of a discovery if some follower cannot come.
  std::optional<std::string> gather_followers() {
    LeaderAddress leader_address{std::format("shoal-{:016x}", random_id()), random_id(),
                                 Heap::mine().id(), rendezvous_.label, false};
    const Listener listener(leader_address.socket);
    leader_address.publish(store_);
    while (true) {
      while (auto channel = listener.accept()) {
        if (channel->peer_is_same_user()) strangers_.push_back(std::move(*channel));
      }
      for (auto stranger = strangers_.begin(); stranger != strangers_.end();) {
        stranger = identify(*stranger, leader_address) ? strangers_.erase(stranger) : stranger + 1;
      }
      if (std::ssize(hellos_) == rendezvous_.size) return std::nullopt;

      std::vector<int> descriptors{listener.descriptor()};
      for (const Channel& stranger : strangers_) descriptors.push_back(stranger.descriptor());
      for (const auto& [rank, channel] : followers_) {
        if (Descriptor none; channel.receive({}, none) != Channel::Status::not_yet) lost(rank);
      }
      if (store_.find(leader_address.unreachable_key())) {
        leader_address.is_discovery = true;
        leader_address.publish(store_);
        return leader_address.socket;
      }
      idle(descriptors, missing_ranks());
    }
  }

  // False if the caller has not spoken yet.
  bool identify(Channel& caller, const LeaderAddress& leader_address) {
    Hello hello{};
    Descriptor heap;
    const auto status = caller.receive(std::as_writable_bytes(std::span(&hello, 1)), heap);
    if (status == Channel::Status::not_yet) return false;
    if (status == Channel::Status::closed || hello.secret != leader_address.secret) return true;
    if (hello.size != rendezvous_.size) {
      fail(ErrorKind::mismatch, "rank {} expects {} ranks in group \"{}\", and rank 0 expects {}",
           hello.rank, hello.size, rendezvous_.group_name, rendezvous_.size);
    }
    if (!hellos_.emplace(hello.rank, hello).second) {
      fail(ErrorKind::mismatch, "two processes claim to be rank {} of group \"{}\"", hello.rank,
           rendezvous_.group_name);
    }
    peers_[hello.heap_id] = Peer::adopt(hello.heap_id, std::move(heap));
    followers_.emplace(hello.rank, std::move(caller));
    return true;
  }

  [[nodiscard]] std::string missing_ranks() const {
    std::vector<std::string> missing;
    for (int rank = 0; rank < rendezvous_.size; ++rank) {
      if (!hellos_.contains(rank)) missing.push_back(name_of(rank));
    }
    return join(missing, ", ");
  }

  void describe_members(const Segment& segment) const {
    host::CpuSet cpus;
    double quota = 0;
    for (const auto& [rank, hello] : hellos_) {
      segment.member(rank).heap_id = hello.heap_id;
      segment.member(rank).pid = hello.pid;
      cpus |= hello.cpus;
      quota = std::max(quota, hello.cpu_quota);
    }
    segment.common().crowded =
        rendezvous_.crowded ||
        rendezvous_.size > std::min(quota, static_cast<double>(cpus.count()));
  }

  // One follower at a time, since the kernel limits how many descriptors may be in flight.
  void equip(int rank, const Channel& channel, const Descriptor& segment_file) {
    for (const auto& [heap_id, peer] : peers_) {
      if (heap_id == hellos_.at(rank).heap_id) continue;
      if (!send(channel, rank, reply(Reply::Kind::heap, heap_id), peer->descriptor())) lost(rank);
    }
    if (!send(channel, rank, reply(Reply::Kind::segment), segment_file.get())) lost(rank);
    Descriptor none;
    receive<Hello>(channel, rank, none);
  }

  std::vector<Channel> strangers_;
  std::map<int, Channel> followers_;
  std::map<int, Hello> hellos_;
};

class Follower : Participant {
 public:
  Follower(const Rendezvous& rendezvous, Store& store) : Participant(rendezvous, store) {}

  Meeting meet() {
    for (std::string declined;; idle({}, name_of(0))) {
      const auto leader_address = LeaderAddress::find(store_);
      if (!leader_address) continue;
      if (leader_address->is_discovery) return {{}, leader_address->socket};
      if (leader_address->socket == declined) continue;
      const bool is_wanted = leader_address->label == rendezvous_.label;
      const auto channel = is_wanted ? Channel::connect(leader_address->socket) : std::nullopt;
      if (channel && channel->peer_is_same_user()) return attend(*leader_address, *channel);
      declined = leader_address->socket;
      store_.set(leader_address->unreachable_key(), "");
    }
  }

 private:
  // A leader that calls a discovery does so before it hangs up.
  Meeting attend(const LeaderAddress& leader_address, const Channel& channel) {
    try {
      return {be_equipped(leader_address, channel), ""};
    } catch (const Error&) {
      const auto now = has_heard_ ? std::nullopt : LeaderAddress::find(store_);
      if (now && now->is_discovery) return {{}, now->socket};
      throw;
    }
  }

  Membership be_equipped(const LeaderAddress& leader_address, const Channel& channel) {
    // The leader knows who is missing, so its timeout should come first.
    deadline_ = deadline_after(rendezvous_.timeout) + std::chrono::seconds(1);
    const Hello hello = Hello::mine(rendezvous_, leader_address.secret);
    // A send that fails is explained by the next packet, or by its absence.
    send(channel, 0, hello,
         leader_address.heap_id == hello.heap_id ? -1 : Heap::mine().descriptor());
    for (std::optional<Segment> segment;;) {
      Descriptor file;
      const auto reply = receive<Reply>(channel, 0, file);
      has_heard_ = true;
      switch (reply.kind) {
        case Reply::Kind::heap:
          peers_[reply.heap_id] = Peer::adopt(reply.heap_id, std::move(file));
          break;
        case Reply::Kind::segment:
          segment.emplace(file, rendezvous_.size);
          send(channel, 0, hello);
          is_ready_ = true;
          break;
        case Reply::Kind::go:
          return membership(std::move(segment.value()));
        case Reply::Kind::refusal:
          throw Error(reply.error_kind, reply.error.get());
      }
    }
  }

  bool has_heard_ = false;
};

}  // namespace

Meeting meet(const Rendezvous& rendezvous, Store& store) {
  return rendezvous.rank == 0 ? Leader(rendezvous, store).meet()
                              : Follower(rendezvous, store).meet();
}

void close_discovery(Store& store) {
  store.set(leader_address_key, no_leader_address);
}

bool is_superseded(Store& store, const std::string& discovery) {
  const auto leader_address = LeaderAddress::find(store);
  return leader_address && leader_address->socket != discovery;
}

}  // namespace shoal::shm
