// What ranks tell each other while a group forms, and afterwards. Their peer here is the input.

#include <array>
#include <cstring>

#include "collectives/p2p/mailbox.h"
#include "rendezvous/group/collective_bootstrap.h"
#include "rendezvous/group/discovery.h"
#include "rendezvous/group/store_bootstrap.h"
#include "shoal/bootstrap.h"
#include "target.h"
#include "transport/links.h"
#include "transport/shm/ring_pipe.h"

namespace shoal::fuzz {
namespace {

// Gives the input's parts one by one, and then ends the attempt.
class Script {
 public:
  explicit Script(const std::string& input) : parts_(parts_of(input, 0)) {}

  std::string next() {
    if (said_ == parts_.size()) throw Error(ErrorKind::aborted, "the input has ended");
    return parts_[said_++];
  }

 private:
  std::vector<std::string> parts_;
  std::size_t said_ = 0;
};

struct ScriptedStore final : Store, Script {
  using Script::Script;
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::string> find(const std::string& /*key*/) override { return next(); }
};

struct ScriptedBootstrap final : CollectiveBootstrap, Script {
  using Script::Script;
  std::vector<std::string> exchange(const std::string& mine) override { return {next(), mine}; }
};

const shm::Rendezvous as_rank_1{1, 2, "fuzz", Milliseconds(0), false, 0, {}, [](bool) {}};

// Rank 0 of a group whose ranks have these nodes.
shm::Node make_node(const std::vector<int>& labels) {
  RankMap rank_map("fuzz", 0, labels);
  const int size = rank_map.count_on(0);
  const auto mine = std::make_shared<shm::Peer>(Descriptor());
  return {{shm::Segment(shm::Segment::make_file(size), size), std::vector(size, mine)},
          std::move(rank_map)};
}

std::span<const std::byte> raw(const std::string& text) {
  return std::as_bytes(std::span(text));
}

FUZZ(packing) {
  const auto parts = parts_of(input, 0);
  require(unpack(pack(parts)) == parts, "packing loses nothing");
  require(pack(unpack(input)).size() <= input.size(), "unpacking invents nothing");
}

FUZZ(discovery) {
  ScriptedBootstrap bootstrap(input);
  require(discover_nodes(bootstrap, 1, 0, std::nullopt).leaders[0] == 0, "rank 0 leads its node");
  Store& store = bootstrap.store_for_node(0);
  require(store.find("key").value_or("").size() < input.size(), "the value was sent");
}

FUZZ(store_values) {
  attempt([&] {
    ScriptedStore store(input);
    shm::meet(as_rank_1, store);
  });
  attempt([&] {
    ScriptedStore store(input);
    StoreBootstrap(as_rank_1, store, "discovery").check_for_errors();
  });
  ScriptedStore store(input);
  require(StoreBootstrap(as_rank_1, store, "discovery").share("").size() == 2,
          "each rank has a value");
}

FUZZ(all_gather) {
  bool has_spoken = false;
  const auto all_gather = [&](const std::string& mine) -> std::vector<std::string> {
    if (std::exchange(has_spoken, true)) throw Error(ErrorKind::aborted, "the input has ended");
    return {input, mine};
  };
  form_group(all_gather, 1, 2);
}

// Each part is a message, without the group's token. The worker is its own peer.
FUZZ(link_messages) {
  static const ucx::Route route{false, "lo"};
  static const auto context = ucx::Context::get(route);
  shm::Node node = make_node({0, 1});
  ucx::Worker worker(route);
  ucx::Keepalive keepalive("");
  Links links(node, worker, keepalive, std::vector(2, Contact{worker.address(), "", ""}),
              [](int) { return LastCall(); });
  links.open(1);
  const std::uint64_t token = links.token();
  for (const std::string& part : parts_of(input, 0)) {
    const std::string message =
        std::string(reinterpret_cast<const char*>(&token), sizeof token) + part;
    worker.post(1, {raw(message).begin(), raw(message).end()});
  }
  while (worker.progress() || worker.has_unsent_messages()) links.read();
  links.check_health();
  while (const auto packet = links.take_packet(1)) {
    require(packet->size() >= Links::packet_offset, "the packet has its header");
  }
  if (node.has_failed()) {
    require(node.failure().dead_rank() >= -1 && node.failure().dead_rank() < 2, "it names a rank");
    throw node.failure();
  }
}

// Each part is a record from rank 1, to a rank with a send and two receives under way.
FUZZ(messages) {
  struct Message final : Transfer {
    bool wait(std::optional<Clock::time_point> /*deadline*/) override { return is_done(); }
    void hurry() override {}
    std::vector<std::byte> memory = std::vector<std::byte>(16);
  };
  shm::Node node = make_node({0, 0});
  ThreadPool pool;
  Meter meter(0, 2, false);
  Mailbox mailbox(node, nullptr, pool, meter);
  const auto post = [&](bool is_send, int tag) {
    const auto message = std::make_shared<Message>();
    message->is_send = is_send;
    message->peer = 1;
    message->tag = tag;
    message->data = message->memory;
    mailbox.post(message);
  };
  post(true, 0);
  post(false, 0);
  shm::RingPipe pipe(node.segment(), 1, 0);
  for (std::string part : parts_of(input, 0)) {
    mailbox.progress();
    part.resize(std::max<std::size_t>(part.size(), 32));
    // The header says how long the payload is, and a pipe in memory cannot lose any of it.
    std::uint64_t payload = 0;
    std::memcpy(&payload, &part[24], sizeof payload);
    part.resize(32 + std::min<std::uint64_t>(payload, pipe.longest_payload()));
    pipe.write(raw(part).first(32), raw(part).subspan(32));
  }
  mailbox.progress();
  post(false, 1);
  mailbox.stop_receiving();
  mailbox.progress();
}

}  // namespace
}  // namespace shoal::fuzz
