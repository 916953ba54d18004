#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>

#include "transport/network.h"
#include "transport/ucx/keepalive.h"

namespace shoal {

// What a rank knows of the ranks that it is connected to, and the messages that keep this up to
// date. It never blocks, and it needs a lock around it.
//
// Each end of a link sends the other a heartbeat twice a second. A rank that leaves says goodbye
// and waits for the acknowledgement, so a link that ends otherwise means a death. Failures and
// stall queries are flooded: each rank passes them on over all of its links, and to its node
// through shared memory. What deadlock detection needs is flooded among the leaders alone.
class Links {
 public:
  // `last_call` answers for the ranks of this node, by local rank.
  Links(shm::Node& node, ucx::Worker& worker, ucx::Keepalive& keepalive,
        std::vector<Contact> contacts, std::function<LastCall(int)> last_call);

  // The same on all ranks of this group, and on no other.
  [[nodiscard]] std::uint64_t token() const { return token_; }
  [[nodiscard]] std::size_t count() const { return links_.size(); }

  void open(int peer) { link_to(peer); }
  [[nodiscard]] bool is_broken(int peer) { return link_to(peer).loss.has_value(); }
  [[nodiscard]] const LastCall& last_call(int peer) { return link_to(peer).last_call; }
  [[nodiscard]] std::string describe_unreachable(int peer);

  // Whether `peer` has left or cannot be reached, and no death has been reported to explain it.
  [[nodiscard]] bool is_gone(int peer);
  // The error for a `call` that waits for `peer` in vain, if it does.
  [[nodiscard]] std::optional<Error> find_absence(int peer, std::uint64_t number,
                                                  const std::string& call);

  // Handles what the worker has collected.
  void read();
  // Sends the heartbeats that are due.
  void send_heartbeats();
  // On a leader, tells the other nodes what is new about the waits of its own.
  void relay_waits();
  void check_keepalive();
  // Reports deaths, and the ranks that a stall query asks for.
  void check_health();

  // Asks all ranks to name those that keep call `number` waiting. The first that can fails the
  // group, with a message that starts with `headline`.
  void query_stall(std::uint64_t number, const std::string& headline);

  // Packets arrive in the order they were sent.
  void send_packet(int peer, std::span<const std::byte> head, std::span<const std::byte> body);
  // The next packet from `peer`, whose contents start at `packet_offset`.
  std::optional<ucx::Bytes> take_packet(int peer);
  static constexpr std::size_t packet_offset = 32;
  [[nodiscard]] const std::set<int>& writers() const { return writers_; }

  // Passes on the group's failure if it has one, and says goodbye. Call it until it returns true,
  // when every peer that can answer has.
  bool take_leave();

 private:
  enum class Kind : std::uint32_t {
    heartbeat,
    heartbeat_ack,
    packet,
    stall_query,
    failure,
    goodbye,
    goodbye_ack,
    awaited_call,
    wait_notice
  };

  struct Header {
    std::uint64_t token;
    std::uint64_t number;  // Of the call or the packet.
    int sender;
    Kind kind;
    ErrorKind error_kind;  // These two are for a failure.
    int dead_rank;
  };
  static_assert(sizeof(Header) == packet_offset);

  struct Link {
    bool owes_ack = false;
    Clock::time_point heartbeat_sent_at;
    LastCall last_call;

    bool has_left = false;
    std::optional<std::string> loss;
    std::optional<Clock::time_point> refused_at;  // The keepalive could not be tied.
    std::optional<Clock::time_point> ended_at;    // By either of the two.
    bool was_told_goodbye = false;
    bool has_acked_goodbye = false;

    std::uint64_t packets_sent = 0;
    std::uint64_t packets_taken = 0;
    std::map<std::uint64_t, ucx::Bytes> packets;
  };

  Link& link_to(int peer);
  void post(int peer, Kind kind, std::uint64_t number, std::span<const std::byte> head = {},
            std::span<const std::byte> body = {});
  void post_last_call(int peer, Kind kind);
  void send_heartbeat(int peer, Link& link);
  void read(ucx::Bytes message);
  void post_to_leaders(Kind kind, std::uint64_t number, std::span<const std::byte> body = {});
  void relay_awaited_call();
  void relay(const shm::WaitNotice& notice);
  void read_wait_notice(std::span<const std::byte> bytes);
  static void lose(Link& link, const std::string& reason);
  [[nodiscard]] static bool is_silent(const Link& link);
  [[nodiscard]] std::optional<Error> find_death();
  [[nodiscard]] std::string find_stalled() const;

  shm::Node& node_;
  const RankMap& rank_map_;
  ucx::Worker& worker_;
  ucx::Keepalive& keepalive_;
  std::vector<Contact> contacts_;
  std::function<LastCall(int)> last_call_;
  std::uint64_t token_ = 0;

  std::map<int, Link> links_;
  std::set<int> writers_;  // The peers with packets waiting.
  std::optional<LastCall> stall_query_;
  std::optional<Clock::time_point> local_death_at_;
  std::uint64_t relayed_call_ = 0;
  // By rank, when its last notice that was passed on was renewed, by that rank's clock.
  std::map<int, Clock::time_point> relayed_notices_;
};

}  // namespace shoal
