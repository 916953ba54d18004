#include "rendezvous/group/collective_bootstrap.h"

#include <utility>

namespace shoal {

std::vector<std::string> CollectiveBootstrap::share(const std::string& mine) {
  share_leader_addresses();
  return exchange(mine);
}

Store& CollectiveBootstrap::store_for_node(int leader) {
  leader_ = leader;
  leader_addresses_are_due_ = true;
  return *this;
}

void CollectiveBootstrap::share_leader_addresses(const std::string& mine) {
  if (!std::exchange(leader_addresses_are_due_, false)) return;
  leader_address_ = unpack(exchange(mine).at(leader_));
}

void CollectiveBootstrap::set(const std::string& key, const std::string& value) {
  share_leader_addresses(pack({key, value}));
}

std::optional<std::string> CollectiveBootstrap::find(const std::string& key) {
  share_leader_addresses();
  if (leader_address_.size() < 2 || leader_address_[0] != key) return std::nullopt;
  return leader_address_[1];
}

}  // namespace shoal
