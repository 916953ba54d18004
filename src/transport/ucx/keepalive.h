#pragma once

#include <set>

#include "transport/ucx/worker.h"

namespace shoal::ucx {

// Idle TCP connections beside RDMA ones. The kernel closes them when a process dies, while an
// adapter takes most of a minute to give up on it.
class Keepalive {
 public:
  // Without a usable `interface`, it never trips.
  explicit Keepalive(const std::string& interface);

  [[nodiscard]] std::string address() const { return worker_ ? worker_->address() : ""; }

  // Each of the two ranks must call it.
  void tie(int me, int peer, const std::string& address);

  // The connections that have ended, or could not be made, since the last call.
  std::vector<Worker::Loss> check();
  [[nodiscard]] bool has_reached(int peer) const { return heard_from_.contains(peer); }

 private:
  std::optional<Worker> worker_;
  std::set<int> heard_from_;
};

}  // namespace shoal::ucx
