#include "rendezvous/group/discovery.h"

#include <algorithm>
#include <climits>

#include "base/fail.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "host/cpus.h"
#include "rendezvous/node/channel.h"
#include "transport/ucx/route.h"

namespace shoal {
namespace {

using host::Interface;

struct Card {
  [[nodiscard]] std::string packed() const {
    return pack({socket, std::to_string(label), kernel, cpus, anchor, pack(addresses)});
  }

  static Card from(const std::string& packed) {
    const auto field = unpack(packed, 6);
    if (field[3].find_first_not_of("01") != std::string::npos) fail_as_damaged();
    return {field[0],        unpack_number(field[1], INT_MAX), field[2], field[3], field[4],
            unpack(field[5])};
  }

  std::string socket;
  int label;
  std::string kernel;
  std::string cpus;
  std::string anchor;  // The address that it reaches the store from, unless that is loopback.
  std::vector<std::string> addresses;
};

bool can_meet(const Card& other) {
  const auto channel = shm::Channel::connect(other.socket);
  return channel && channel->peer_is_same_user();
}

bool is_crowded(std::span<const Card> cards, const Card& mine) {
  host::CpuSet cpus;
  std::size_t ranks = 0;
  for (const Card& card : cards) {
    if (card.kernel != mine.kernel) continue;
    cpus |= host::CpuSet(card.cpus);
    ++ranks;
  }
  return ranks > cpus.count();
}

// Host names often resolve to loopback, and docker bridges have the same address on every machine.
// So the choice follows routes: to the store, to where the others reach the store from, to a subnet
// that another node is on, and last to any of its addresses.
Interface choose_interface(const std::vector<Interface>& candidates, const Card& mine,
                           const std::vector<const Card*>& remote) {
  std::vector<std::string> sources{mine.anchor};
  const auto add_route = [&](const std::string& to) {
    sources.push_back(host::source_towards(to).value_or(""));
  };
  const auto anchored =
      std::ranges::find_if(remote, [](auto* card) { return !card->anchor.empty(); });
  if (anchored != remote.end()) add_route((*anchored)->anchor);

  std::vector<std::string> theirs = remote.front()->addresses;
  std::erase_if(theirs, [&](auto& address) { return std::ranges::count(mine.addresses, address); });
  for (const Interface& one : candidates) {
    if (std::ranges::any_of(theirs, [&](auto& address) { return one.is_beside(address); })) {
      sources.push_back(one.address);
    }
  }
  std::ranges::for_each(theirs, add_route);

  for (const std::string& source : sources) {
    const auto found = std::ranges::find(candidates, source, &Interface::address);
    if (found != candidates.end()) return *found;
  }
  return candidates.front();
}

}  // namespace

Discovery discover_nodes(Bootstrap& bootstrap, int rank, int label,
                         const std::optional<std::string>& store_host) {
  Card mine{std::format("shoal-{:016x}", random_id()), label, host::kernel_id(),
            host::allowed_cpus().to_string(),          "",    {}};
  mine.cpus.erase(0, mine.cpus.find('1'));
  const std::vector<Interface> all = host::interfaces();
  const std::string source = store_host ? host::source_towards(*store_host).value_or("") : "";
  for (const Interface& one : all) {
    if (one.is_loopback) continue;
    mine.addresses.push_back(one.address);
    if (one.address == source) mine.anchor = source;
  }

  const shm::Listener listener(mine.socket);
  std::vector<Card> cards;
  for (const std::string& packed : bootstrap.share(mine.packed()))
    cards.push_back(Card::from(packed));
  const auto lower = std::span(cards).first(rank);
  const auto leader = std::ranges::find_if(
      lower, [&](const Card& card) { return card.label == label && can_meet(card); });
  const bool shares_loopback = shm::Channel::connect(cards[0].socket) && ucx::can_use_loopback();

  Discovery discovery;
  discovery.crowded = is_crowded(cards, mine);
  bool all_share_loopback = true;
  const std::string answer =
      pack({shares_loopback ? "y" : "n", std::to_string(leader - lower.begin())});
  for (const std::string& of_rank : bootstrap.share(answer)) {
    const auto field = unpack(of_rank, 2);
    all_share_loopback &= field[0] == "y";
    discovery.leaders.push_back(
        unpack_number(field[1], static_cast<int>(discovery.leaders.size())));
  }

  std::vector<const Card*> remote;
  for (std::size_t other = 0; other < cards.size(); ++other) {
    if (discovery.leaders[other] != discovery.leaders[rank]) remote.push_back(&cards[other]);
  }
  if (remote.empty()) return discovery;
  std::stable_partition(remote.begin(), remote.end(),
                        [&](auto* card) { return card->addresses != mine.addresses; });

  const auto wanted = setting<Names>("SHOAL_INTERFACES");
  std::vector<Interface> candidates = host::pick_interfaces(all, wanted);
  const auto loopback = std::ranges::find(candidates, true, &Interface::is_loopback);
  if (all_share_loopback && loopback != candidates.end()) {
    discovery.interface = *loopback;
    return discovery;
  }
  std::erase_if(candidates, [](const Interface& one) { return one.is_loopback; });
  if (candidates.empty()) {
    fail(ErrorKind::system, "rank {} has no interface{} that can lead to another node. {} has {}.",
         rank, wanted.empty() ? "" : " in SHOAL_INTERFACES", host::host_name(), describe(all));
  }
  discovery.interface = choose_interface(candidates, mine, remote);
  return discovery;
}

int split_label(int rank, int size) {
  const auto numbers = setting<std::vector<int>>("SHOAL_SPLIT");
  if (numbers.empty()) return 0;
  if (numbers.size() > 1) return numbers[rank % numbers.size()];
  return static_cast<int>(std::int64_t{rank} * numbers[0] / size);
}

}  // namespace shoal
