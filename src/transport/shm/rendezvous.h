#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/store.h"
#include "transport/shm/peer.h"
#include "transport/shm/segment.h"

namespace shoal::shm {

// What a rank holds once its group has formed.
struct Membership {
  Segment segment;
  std::vector<std::shared_ptr<Peer>> peers;  // By rank.
};

struct Rendezvous {
  int rank;
  int size;
  std::string group_name;
  Milliseconds timeout;
  bool crowded;  // Known already, from a larger group.
  int label;     // Ranks with different labels keep apart, as if on different machines.
  std::span<const int> members;  // Each rank's number in its group, if these are only some.
  // Called while waiting; throws to give up. Once this rank `is_ready`, others may have their group
  // already and be free to exit, and the host reports any that went too early.
  std::function<void(bool is_ready)> patrol;
};

struct Meeting {
  std::optional<Membership> membership;
  std::string census;  // Otherwise: a name for the keys under which ranks find out who is where.
};

// Rank 0, the host, listens on a local socket and leaves an invitation in the store: the socket's
// name and a secret. Each guest connects, shows the secret and hands over its heap. When all have
// come, the host gives each the segment and the other heaps, and the sockets are closed.
//
// A guest that cannot connect leaves its regrets under the socket's name, and keeps reading the
// store. If the invitation is an earlier group's, nobody reads them. If it is not, the host turns
// it into the call for a census.
Meeting meet(const Rendezvous& rendezvous, Store& store);

// For rank 0, once all have answered, so that a later group does not take the census for its own.
void close_census(Store& store);

// Whether a later group has put its invitation in the place of this census.
bool is_superseded(Store& store, const std::string& census);

}  // namespace shoal::shm
