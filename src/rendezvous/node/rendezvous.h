#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/store.h"
#include "transport/shm/node.h"

namespace shoal::shm {

struct Rendezvous {
  int rank;
  int size;
  std::string group_name;
  Milliseconds timeout;
  bool crowded;  // Known already, from a larger group.
  int label;     // Ranks with different labels keep apart, as if on different machines.
  std::span<const int> members;  // Each rank's number in its group, if these are only some.
  // Called while waiting; throws to give up. Once this rank `is_ready`, others may have their group
  // already and be free to exit, and the leader reports any that went too early.
  std::function<void(bool is_ready)> check_health;
};

struct Meeting {
  std::optional<Membership> membership;
  std::string discovery;  // Otherwise: a name for the keys under which ranks find out who is where.
};

// Rank 0, the leader, listens on a local socket and leaves its address in the store: the socket's
// name and a secret. Each follower connects, shows the secret and hands over its heap. When all
// have come, the leader gives each the segment and the other heaps, and the sockets are closed.
//
// A follower that cannot connect leaves a failure report under the socket's name, and keeps reading
// the store. If the leader address is an earlier group's, nobody reads them. If it is not, the
// leader turns it into the call for a discovery.
Meeting meet(const Rendezvous& rendezvous, Store& store);

// For rank 0, once all have answered, so that a later group does not take the discovery for its
// own.
void close_discovery(Store& store);

// Whether a later group has put its leader address in the place of this discovery.
bool is_superseded(Store& store, const std::string& discovery);

}  // namespace shoal::shm
