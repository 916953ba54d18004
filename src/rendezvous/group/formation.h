#pragma once

#include "rendezvous/group/bootstrap.h"
#include "rendezvous/node/rendezvous.h"
#include "transport/network.h"

namespace shoal {

// A rank's ways to the others in its group.
struct Transports {
  std::unique_ptr<shm::Node> node;
  std::unique_ptr<Network> network;  // Null if the group has one node.
  std::string place;                 // How its peers' messages describe this rank's address.
};

struct Formation {
  shm::Rendezvous rendezvous;
  std::vector<int> outer_ranks;
  std::function<LastCall(const shm::Node&, int)> last_call;
};

// Finds the other ranks through the store. A group on one node needs one value from it, and no UCX.
Transports form_transports(const Formation& formation, Store& store);

// The same through a bootstrap. `store_host` is a hint of which interface leads to the other nodes.
Transports form_transports(const Formation& formation, Bootstrap& bootstrap,
                           const std::optional<std::string>& store_host);

// How many times derive_transports() calls Bootstrap::share(), at most.
inline constexpr int shares_to_derive = 2;

// For a group made from members of another, whose nodes and route it keeps.
Transports derive_transports(const Formation& formation, Bootstrap& bootstrap,
                             const Transports& parent, std::span<const int> ranks_in_parent);

}  // namespace shoal
