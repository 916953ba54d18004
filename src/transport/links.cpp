#include "transport/links.h"

#include <algorithm>
#include <cstring>
#include <format>

namespace shoal {
namespace {

using namespace std::chrono_literals;

constexpr auto ping_interval = 500ms;
constexpr auto longest_silence = 1s;

// A rank may finish its last call and die while others are still finishing theirs.
constexpr auto death_notice = 300ms;

// A rank may have left because another died, and that is the better explanation.
constexpr auto absence_notice = 2 * death_notice;

constexpr auto notice_interval = shm::WaitNotice::lease / 4;

constexpr auto goodbye_timeout = 100ms;
constexpr auto first_answer_time = 5s;

bool has_passed(Clock::duration time, std::optional<Clock::time_point> since) {
  return since && Clock::now() - *since > time;
}

std::span<const std::byte> bytes_of(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace

Links::Links(shm::Node& node, ucx::Worker& worker, ucx::Keepalive& keepalive,
             std::vector<Contact> contacts, std::function<LastCall(int)> last_call)
    : node_(node),
      rank_map_(node.rank_map()),
      worker_(worker),
      keepalive_(keepalive),
      contacts_(std::move(contacts)),
      last_call_(std::move(last_call)) {
  // An address has its worker's random identifier.
  for (const char byte : contacts_[0].address) {
    token_ = scramble(token_ + static_cast<unsigned char>(byte));
  }
}

Links::Link& Links::link_to(int peer) {
  const auto [entry, is_new] = links_.try_emplace(peer);
  if (is_new) {
    worker_.connect(peer, contacts_[peer].address);
    keepalive_.tie(rank_map_.rank(), peer, contacts_[peer].keepalive_address);
    send_heartbeat(peer, entry->second);
  }
  return entry->second;
}

void Links::post(int peer, Kind kind, std::uint64_t number, std::span<const std::byte> head,
                 std::span<const std::byte> body) {
  if (link_to(peer).loss) return;
  Header header{token_, number, rank_map_.rank(), kind, ErrorKind::system, -1};
  if (kind == Kind::failure) {
    header.error_kind = node_.failure().kind();
    header.dead_rank = node_.failure().dead_rank();
  }
  ucx::Bytes message;
  message.reserve(sizeof header + head.size() + body.size());
  for (const auto part :
       {std::span<const std::byte>(std::as_bytes(std::span(&header, 1))), head, body}) {
    message.insert(message.end(), part.begin(), part.end());
  }
  worker_.post(peer, std::move(message));
}

void Links::post_last_call(int peer, Kind kind) {
  const LastCall mine = last_call_(node_.rank());
  post(peer, kind, mine.number, bytes_of(mine.text));
}

void Links::send_heartbeat(int peer, Link& link) {
  link.owes_ack = true;
  link.heartbeat_sent_at = Clock::now();
  post_last_call(peer, Kind::heartbeat);
}

void Links::send_heartbeats() {
  for (auto& [peer, link] : links_) {
    const bool is_open = !link.ended_at && !link.was_told_goodbye;
    if (is_open && !link.owes_ack && has_passed(ping_interval, link.heartbeat_sent_at))
      send_heartbeat(peer, link);
  }
}

bool Links::is_silent(const Link& link) {
  return !link.ended_at && link.owes_ack && has_passed(longest_silence, link.heartbeat_sent_at);
}

void Links::read() {
  for (ucx::Bytes& message : worker_.collect_messages()) read(std::move(message));
  for (const auto& [peer, reason] : worker_.collect_losses()) lose(link_to(peer), reason);
}

void Links::lose(Link& link, const std::string& reason) {
  if (!link.loss) link.loss = reason;
  if (!link.ended_at) link.ended_at = Clock::now();
}

// A firewall may refuse the keepalive, but then the peer still answers over RDMA.
void Links::check_keepalive() {
  for (const auto& [peer, reason] : keepalive_.check()) {
    if (keepalive_.has_reached(peer)) lose(link_to(peer), reason);
    link_to(peer).refused_at = Clock::now();
  }
  for (auto& [peer, link] : links_) {
    if (!worker_.has_answered(peer) && has_passed(first_answer_time, link.refused_at)) {
      lose(link, "it refuses connections");
    }
  }
}

void Links::read(ucx::Bytes message) {
  Header header{};
  if (message.size() < sizeof header) return;
  std::memcpy(&header, message.data(), sizeof header);
  // A rank of another group may take our port for that of a peer that has gone.
  if (header.token != token_ || header.sender < 0 || header.sender >= rank_map_.size()) return;
  if (header.dead_rank < -1 || header.dead_rank >= rank_map_.size()) return;
  if (header.error_kind < ErrorKind() || header.error_kind > ErrorKind::system) return;
  const auto text = [&] {
    return std::string(reinterpret_cast<const char*>(message.data()) + sizeof header,
                       message.size() - sizeof header);
  };

  const int peer = header.sender;
  Link& link = link_to(peer);
  worker_.mark_answered(peer);
  switch (header.kind) {
    case Kind::heartbeat:
      link.last_call = {header.number, text()};
      return post_last_call(peer, Kind::heartbeat_ack);
    case Kind::heartbeat_ack:
      link.last_call = {header.number, text()};
      link.owes_ack = false;
      return;
    case Kind::packet:
      link.packets[header.number] = std::move(message);
      writers_.insert(peer);
      return;
    case Kind::stall_query:
      return query_stall(header.number, text());
    case Kind::failure:
      return node_.report({header.error_kind, text(), header.dead_rank});
    case Kind::goodbye:
      link.last_call = {header.number, text()};
      link.has_left = true;
      if (!link.ended_at) link.ended_at = Clock::now();
      return post(peer, Kind::goodbye_ack, 0);
    case Kind::goodbye_ack:
      link.has_acked_goodbye = true;
      return;
    case Kind::awaited_call:
      node_.segment().common().waits.await_call(header.number);
      return relay_awaited_call();
    case Kind::wait_notice:
      return read_wait_notice(std::span(message).subspan(sizeof header));
  }
}

void Links::post_to_leaders(Kind kind, std::uint64_t number, std::span<const std::byte> body) {
  for (const auto& [peer, link] : links_) {
    const bool is_open = !link.ended_at && !link.was_told_goodbye && !is_silent(link);
    if (is_open && rank_map_.local_rank(peer) == 0) post(peer, kind, number, body);
  }
}

void Links::relay_waits() {
  if (node_.rank() != 0) return;
  relay_awaited_call();
  for (int rank = 0; rank < node_.size(); ++rank) {
    const auto notice = node_.segment().member(rank).wait_notice.read();
    if (notice && notice->renewed_at >= relayed_notices_[notice->rank] + notice_interval) {
      relay(*notice);
    }
  }
}

void Links::relay_awaited_call() {
  const std::uint64_t awaited = node_.segment().common().waits.awaited_call();
  if (std::exchange(relayed_call_, awaited) != awaited)
    post_to_leaders(Kind::awaited_call, awaited);
}

void Links::relay(const shm::WaitNotice& notice) {
  relayed_notices_[notice.rank] = notice.renewed_at;
  post_to_leaders(Kind::wait_notice, 0, std::as_bytes(std::span(&notice, 1)));
}

// With every slot taken, the notice is dropped. So many ranks are then blocked that they mostly
// wait in the same call, and one of them is enough to show the deadlock.
void Links::read_wait_notice(std::span<const std::byte> bytes) {
  shm::WaitNotice notice{};
  if (node_.rank() != 0 || bytes.size() != sizeof notice) return;
  std::memcpy(&notice, bytes.data(), sizeof notice);
  if (notice.rank < 0 || notice.rank >= rank_map_.size() || rank_map_.is_local(notice.rank)) return;
  if (notice.renewed_at <= relayed_notices_[notice.rank]) return;

  auto& slots = node_.segment().common().waits.remote_notices;
  auto* slot = std::ranges::find_if(slots, [&](const auto& taken) {
    const auto held = taken.read();
    return held && held->rank == notice.rank;
  });
  if (slot == slots.end()) {
    slot = std::ranges::find_if(slots, [](const auto& taken) { return !taken.read(); });
  }
  if (slot == slots.end()) return;
  relay(notice);
  notice.renewed_at = Clock::now();
  slot->write(notice);
}

std::string Links::describe_unreachable(int peer) {
  return std::format("{} ({}) cannot reach {} ({}): {}", rank_map_.name_of(rank_map_.rank()),
                     contacts_[rank_map_.rank()].place, rank_map_.name_of(peer),
                     contacts_[peer].place, link_to(peer).loss.value_or("no answer"));
}

bool Links::is_gone(int peer) {
  return has_passed(absence_notice, link_to(peer).ended_at);
}

std::optional<Error> Links::find_absence(int peer, std::uint64_t number, const std::string& call) {
  if (!is_gone(peer)) return std::nullopt;
  const Link& link = link_to(peer);
  if (!link.has_left) {
    return Error(ErrorKind::peer_lost, std::format("in {}, {}", call, describe_unreachable(peer)));
  }
  // What it sent for a call that it has finished is on its way.
  if (link.last_call.number >= number && !link.loss) return std::nullopt;
  return Error(ErrorKind::peer_lost,
               std::format("{} exited or left before {}; {}", rank_map_.name_of(peer), call,
                           link.last_call.text));
}

std::optional<Error> Links::find_death() {
  if (auto death = node_.rank() == 0 ? node_.find_death() : std::nullopt) {
    if (!local_death_at_) local_death_at_ = Clock::now();
    return has_passed(death_notice, local_death_at_) ? death : std::nullopt;
  }
  for (const auto& [peer, link] : links_) {
    // One that has never answered may have left long ago.
    if (!link.loss || link.has_left || !worker_.has_answered(peer)) continue;
    if (!has_passed(death_notice, link.ended_at)) continue;
    return Error(
        ErrorKind::peer_lost,
        std::format("{} of group \"{}\" died or was cut off ({}: {})", rank_map_.name_of(peer),
                    rank_map_.group_name(), contacts_[peer].place, *link.loss),
        peer);
  }
  return std::nullopt;
}

std::string Links::find_stalled() const {
  std::string lines;
  for (int rank = 0; rank < node_.size() && stall_query_; ++rank) {
    const LastCall last = last_call_(rank);
    const bool is_stopped =
        !node_.has_left(rank) && has_passed(longest_silence, node_.heartbeat(rank));
    if (last.number < stall_query_->number || is_stopped) {
      lines += std::format("\n  {}: {}", node_.name_of(rank), last.text);
    }
  }
  // A rank that is behind may be waiting for a message from one of these.
  for (const auto& [peer, link] : links_) {
    if (!is_silent(link)) continue;
    lines += std::format(
        "\n  {}: it does not answer, so it is stopped, or its host ({}) is down or cut off",
        rank_map_.name_of(peer), contacts_[peer].place);
  }
  return lines;
}

void Links::check_health() {
  if (const auto death = find_death()) return node_.report(*death);
  for (int rank = 0; rank < node_.size() && !stall_query_; ++rank) {
    const shm::Member& member = node_.segment().member(rank);
    const std::uint64_t number = member.stall_query_number.load(std::memory_order_acquire);
    if (number != 0) return query_stall(number, member.stall_query.get());
  }
  if (!stall_query_) return;
  const std::string stalled = find_stalled();
  if (!stalled.empty()) node_.report({ErrorKind::timeout, stall_query_->text + stalled});
}

void Links::query_stall(std::uint64_t number, const std::string& headline) {
  if (stall_query_) return;
  stall_query_ = {number, headline};
  shm::Member& me = node_.segment().member(node_.rank());
  me.stall_query.set(headline);
  me.stall_query_number.store(number, std::memory_order_release);
  for (const auto& [peer, link] : links_) post(peer, Kind::stall_query, number, bytes_of(headline));
  check_health();
}

void Links::send_packet(int peer, std::span<const std::byte> head,
                        std::span<const std::byte> body) {
  post(peer, Kind::packet, link_to(peer).packets_sent++, head, body);
}

std::optional<ucx::Bytes> Links::take_packet(int peer) {
  if (!writers_.contains(peer)) return std::nullopt;
  Link& link = link_to(peer);
  auto entry = link.packets.extract(link.packets_taken);
  if (!entry) return std::nullopt;
  ++link.packets_taken;
  if (link.packets.empty()) writers_.erase(peer);
  return std::move(entry.mapped());
}

bool Links::take_leave() {
  check_keepalive();
  bool is_free = true;
  for (auto& [peer, link] : links_) {
    if (!std::exchange(link.was_told_goodbye, true)) {
      if (node_.has_failed()) post(peer, Kind::failure, 0, bytes_of(node_.failure().message()));
      post_last_call(peer, Kind::goodbye);
    }
    if (link.loss || (node_.has_failed() && is_silent(link))) continue;
    // One that has left wants only our acknowledgement, and may be gone before our goodbye reaches
    // it.
    const bool is_served = link.has_left && has_passed(goodbye_timeout, link.ended_at);
    is_free &= (link.has_acked_goodbye || is_served) && worker_.unsent_messages(peer) == 0;
  }
  return is_free;
}

}  // namespace shoal
