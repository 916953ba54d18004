#include "transport/ucx/tripwire.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "shoal/error.h"

namespace shoal::ucx {

Tripwire::Tripwire(const std::string& interface) {
  if (interface.empty()) return;
  const Route route{false, interface};
  try {
    if (!Context::get(route)->has_rdma()) worker_.emplace(route);
  } catch (const Error& error) {
    inform(fmt::format("no TCP connections will watch for dead ranks: {}", error.message()));
  }
}

void Tripwire::tie(int me, int peer, const std::string& address) {
  if (!worker_ || address.empty()) return;
  worker_->connect(peer, address);
  Bytes note(sizeof me);
  std::memcpy(note.data(), &me, sizeof me);
  worker_->post(peer, std::move(note));
}

std::vector<Worker::Loss> Tripwire::check() {
  std::vector<Worker::Loss> closed;
  while (worker_ && worker_->progress()) {
    for (const Bytes& note : worker_->collect_notes()) {
      int peer = -1;
      if (note.size() == sizeof peer) std::memcpy(&peer, note.data(), sizeof peer);
      heard_from_.insert(peer);
    }
    std::ranges::move(worker_->collect_losses(), std::back_inserter(closed));
  }
  return closed;
}

}  // namespace shoal::ucx
