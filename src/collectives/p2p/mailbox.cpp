#include "collectives/p2p/mailbox.h"

#include <format>

#include "shoal/communicator.h"
#include "transport/shm/ring_pipe.h"

namespace shoal {
namespace {

constexpr std::size_t longest_short_message = 8 * kib;
constexpr int parts_at_once = 2;

std::string describe_transfer(std::string_view verb, Input data, int peer, int tag) {
  return std::format("{}({}[{}], {} {}, tag {})", verb, name_of(data.type), data.count,
                     verb == "send" ? "to" : "from",
                     peer == any_source ? "any rank" : std::format("rank {}", peer), tag);
}

// The entry that has waited longest with this tag and one of the `peers`, or `waiting.end()`.
template <class Map, class Peers>
auto oldest_in(Map& waiting, int tag, const Peers& peers) {
  auto oldest = waiting.end();
  for (const int peer : peers) {
    const auto found = waiting.lower_bound({tag, peer, 0});
    if (found == waiting.end() || found->first.tag != tag || found->first.peer != peer) continue;
    if (oldest == waiting.end() || found->first.arrival < oldest->first.arrival) oldest = found;
  }
  return oldest;
}

template <class Queue>
auto pop(Queue& queue) {
  auto front = std::move(queue.front());
  queue.pop_front();
  return front;
}

}  // namespace

std::string Transfer::describe() const {
  return describe_transfer(is_send ? "send" : "recv", data, peer, tag);
}

Error Transfer::abandoned(const RankMap& rank_map) const {
  return {ErrorKind::peer_lost,
          std::format("{} exited or left group \"{}\" before {} could finish",
                      peer == any_source ? "every other rank" : rank_map.name_of(peer),
                      rank_map.group_name(), describe())};
}

Mailbox::Mailbox(shm::Node& node, Network* network, ThreadPool& pool, Meter& meter)
    : node_(node), rank_map_(node.rank_map()), network_(network), pool_(pool), meter_(meter) {
  for (const int peer : rank_map_.members(rank_map_.node())) {
    links_[peer].pipe =
        std::make_unique<shm::RingPipe>(node.segment(), node.rank(), rank_map_.local_rank(peer));
  }
}

Mailbox::Link& Mailbox::link_to(int peer) {
  Link& link = links_[peer];
  if (!link.pipe) link.pipe = network_->pipe_to(peer);
  return link;
}

void Mailbox::post(const std::shared_ptr<Transfer>& transfer) {
  ++unfinished_;
  if (transfer->is_send) {
    ++unfinished_sends_;
    transfer->id = next_id_++;
    return link_to(transfer->peer).to_offer.push_back(transfer);
  }
  std::vector<int> sources;
  if (transfer->peer == any_source) {
    for (const auto& [peer, link] : links_) sources.push_back(peer);
  }
  const auto early = oldest_in(early_offers_, transfer->tag,
                               sources.empty() ? std::span(&transfer->peer, 1) : sources);
  if (early == early_offers_.end()) {
    unmatched_.emplace(Label{transfer->tag, transfer->peer, arrivals_++}, transfer);
    return;
  }
  const auto& [header, payload] = early->second;
  if (match(transfer, early->first.peer, header)) {
    kernels::copy(transfer->data.data, payload.data(), payload.size());
  }
  early_offers_.erase(early);
}

bool Mailbox::progress() {
  bool any = false;
  if (network_ != nullptr) {
    any = network_->progress();
    for (const int peer : network_->writers()) link_to(peer);
  }
  for (auto& [peer, link] : links_) {
    if (node_.has_failed()) break;
    const bool has_read = read_from(peer, link);
    if (write_to(peer, link) || has_read) {
      link.pipe->alert_peer();
      any = true;
    }
  }
  return any;
}

bool Mailbox::makes_sense(const Header& header, const Link& link) {
  if (header.payload > link.pipe->longest_payload() || header.type > DataType::byte) return false;
  if (header.kind == Header::Kind::offer) {
    return header.payload <= header.count * size_of(header.type);
  }
  if (header.kind != Header::Kind::data) {
    return header.kind < Header::Kind::data && header.payload == 0;
  }
  if (link.arriving.empty()) return false;
  const Transfer& receive = *link.arriving.front();
  return header.payload <= receive.data.bytes() - receive.moved;
}

// Only so much, so that one eager peer does not starve the others.
bool Mailbox::read_from(int peer, Link& link) {
  Pipe& pipe = *link.pipe;
  std::size_t taken = 0;
  while (taken < parts_at_once * pipe.longest_payload() && pipe.open_next()) {
    Header header{};
    pipe.read(std::as_writable_bytes(std::span(&header, 1)));
    if (!makes_sense(header, link)) {
      node_.report_damage(peer);
      return true;
    }
    if (header.kind == Header::Kind::offer) {
      read_offer(peer, pipe, header);
    } else if (header.kind == Header::Kind::acceptance) {
      // The send is missing if it was cancelled, which happens only once the peer has left.
      if (auto entry = link.offered.extract(header.id)) {
        entry.mapped()->is_met.store(true, std::memory_order_relaxed);
        link.to_stream.push_back(entry.mapped());
      }
    } else if (header.kind == Header::Kind::refusal) {
      if (auto entry = link.offered.extract(header.id)) {
        finish(*entry.mapped(), std::make_exception_ptr(entry.mapped()->abandoned(rank_map_)));
      }
    } else {
      Transfer& receive = *link.arriving.front();
      pipe.read({receive.data.data + receive.moved, header.payload});
      receive.moved += header.payload;
      if (receive.moved == receive.data.bytes()) finish(*pop(link.arriving));
    }
    pipe.release();
    taken += cache_line + header.payload;
  }
  return taken != 0;
}

void Mailbox::read_offer(int peer, Pipe& pipe, const Header& header) {
  const auto found = oldest_in(unmatched_, header.tag, std::array{peer, any_source});
  if (found != unmatched_.end()) {
    const std::shared_ptr<Transfer> receive = std::move(found->second);
    unmatched_.erase(found);
    if (match(receive, peer, header)) return pipe.read({receive->data.data, header.payload});
  }
  EarlyOffer& early = early_offers_[{header.tag, peer, arrivals_++}];
  early = {header, std::vector<std::byte>(header.payload)};
  pipe.read(early.payload);
}

bool Mailbox::match(const std::shared_ptr<Transfer>& receive, int source, const Header& offer) {
  if (offer.type != receive->data.type || offer.count != receive->data.count) {
    const Input sent(nullptr, offer.count, offer.type);
    node_.report({ErrorKind::mismatch,
                  std::format("ranks disagree on a message in group \"{}\"\n  {}: {}\n  {}: {}\n"
                              "A receive must have the type and count of its message.",
                              node_.group_name(), rank_map_.name_of(source),
                              describe_transfer("send", sent, rank_map_.rank(), offer.tag),
                              node_.name_of(node_.rank()), receive->describe())});
    finish(*receive, std::make_exception_ptr(node_.failure()));
    return false;
  }
  receive->peer = receive->source = source;
  receive->is_met.store(true, std::memory_order_relaxed);
  receive->id = offer.id;
  receive->moved = offer.payload;
  link_to(source).to_accept.push_back(receive);
  return true;
}

bool Mailbox::write_to(int peer, Link& link) {
  const std::size_t longest_part = link.pipe->longest_payload();
  bool any = refuses_ && refuse_offers(peer, *link.pipe);
  const auto write = [&](Header::Kind kind, Transfer& transfer, std::size_t payload) {
    const Header header{kind,        transfer.data.type,  transfer.tag,
                        transfer.id, transfer.data.count, payload};
    if (!link.pipe->write(std::as_bytes(std::span(&header, 1)),
                          {transfer.data.data + transfer.moved, payload})) {
      return false;
    }
    transfer.moved += payload;
    return any = true;
  };
  const auto remaining = [](const Transfer& transfer) {
    return transfer.data.bytes() - transfer.moved;
  };

  while (!link.to_accept.empty() && write(Header::Kind::acceptance, *link.to_accept.front(), 0)) {
    auto receive = pop(link.to_accept);
    remaining(*receive) == 0 ? finish(*receive) : link.arriving.push_back(std::move(receive));
  }
  while (!link.to_offer.empty()) {
    Transfer& send = *link.to_offer.front();
    const bool is_short = remaining(send) <= std::min(longest_short_message, longest_part);
    if (!write(Header::Kind::offer, send, is_short ? remaining(send) : 0)) break;
    link.offered[send.id] = pop(link.to_offer);
  }
  for (int parts = 0; !link.to_stream.empty() && parts < parts_at_once;) {
    Transfer& send = *link.to_stream.front();
    if (remaining(send) != 0) {
      if (!write(Header::Kind::data, send, std::min(remaining(send), longest_part))) break;
      ++parts;
    }
    if (remaining(send) == 0) {
      finish(*pop(link.to_stream));
      any = true;
    }
  }
  return any;
}

bool Mailbox::refuse_offers(int peer, Pipe& pipe) {
  const auto refuse = [&](const auto& entry) {
    Header header = entry.second.header;
    header.kind = Header::Kind::refusal;
    header.payload = 0;
    return entry.first.peer == peer && pipe.write(std::as_bytes(std::span(&header, 1)), {});
  };
  return std::erase_if(early_offers_, refuse) != 0;
}

void Mailbox::cancel(const std::function<std::optional<Error>(const Transfer&)>& reason) {
  const auto ends = [&](const std::shared_ptr<Transfer>& transfer) {
    const auto error = reason(*transfer);
    if (error) finish(*transfer, std::make_exception_ptr(*error));
    return error.has_value();
  };
  const auto entry_ends = [&](const auto& entry) { return ends(entry.second); };
  std::erase_if(unmatched_, entry_ends);
  for (auto& [peer, link] : links_) {
    for (Queue* queue : {&link.to_offer, &link.to_stream, &link.to_accept, &link.arriving}) {
      std::erase_if(*queue, ends);
    }
    std::erase_if(link.offered, entry_ends);
  }
}

std::set<int> Mailbox::awaited() const {
  std::set<int> peers;
  for (const auto& [label, receive] : unmatched_) peers.insert(label.peer);
  for (const auto& [peer, link] : links_) {
    if (!link.to_offer.empty() || !link.offered.empty() || !link.to_stream.empty() ||
        !link.to_accept.empty() || !link.arriving.empty()) {
      peers.insert(peer);
    }
  }
  return peers;
}

void Mailbox::finish(Transfer& transfer, std::exception_ptr error) {
  --unfinished_;
  if (transfer.is_send) --unfinished_sends_;
  if (!error) meter_.count_message(transfer.is_send, transfer.peer, transfer.data.bytes());
  transfer.finish(std::move(error), pool_);
  // Another thread of this rank may be asleep, waiting for this transfer.
  node_.message_event().notify_all();
}

}  // namespace shoal
