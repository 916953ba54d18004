#pragma once

#include "host/interfaces.h"
#include "rendezvous/group/bootstrap.h"

namespace shoal {

// What a rank learns by comparing its machine with the others'.
struct Discovery {
  std::vector<int> leaders;   // For each rank, the lowest that it can share memory with.
  bool crowded = false;       // The ranks under this kernel outnumber their CPUs.
  host::Interface interface;  // The one that leads to the other nodes, if there are any.
};

// Ranks share a node if they have the same `label` and can meet on a local socket. `store_host` is
// where this rank reaches the store, if that is on the network.
Discovery discover_nodes(Bootstrap& bootstrap, int rank, int label,
                         const std::optional<std::string>& store_host);

// The node that SHOAL_SPLIT puts a rank on, or 0.
int split_label(int rank, int size);

}  // namespace shoal
