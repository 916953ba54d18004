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
  Store& store;
  int rank;
  int size;
  std::string group_name;
  Milliseconds timeout;
  bool crowded;  // Known already, from a larger group.
  // Called while waiting; throws to give up. Once this rank `is_ready`, others may have their group
  // already and be free to exit, and the host reports any that went too early.
  std::function<void(bool is_ready)> patrol;
};

// Rank 0, the host, listens on a local socket and leaves an invitation in the store: the socket's
// name and a secret. Each guest connects, shows the secret and hands over its heap. When all have
// come, the host gives each the segment and the other heaps, and the sockets are closed.
//
// An invitation left by an earlier group names a socket that nobody listens on, so guests just
// keep reading the store until one works.
Membership meet(const Rendezvous& rendezvous);

}  // namespace shoal::shm
