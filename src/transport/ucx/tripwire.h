#pragma once

#include <set>

#include "transport/ucx/worker.h"

namespace shoal::ucx {

// Idle TCP connections beside RDMA ones. The kernel closes them when a process dies, while an
// adapter takes most of a minute to give up on it. A connection that cannot be made means nothing.
class Tripwire {
 public:
  // Without a usable `interface`, it never trips.
  explicit Tripwire(const std::string& interface);

  [[nodiscard]] std::string address() const { return worker_ ? worker_->address() : ""; }

  // Each of the two ranks must call it.
  void tie(int me, int peer, const std::string& address);

  // The peers that have closed their end since the last call.
  std::vector<Worker::Loss> check();

 private:
  std::optional<Worker> worker_;
  std::set<int> heard_from_;
};

}  // namespace shoal::ucx
