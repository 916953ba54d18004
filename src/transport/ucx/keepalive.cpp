#include "transport/ucx/keepalive.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "shoal/error.h"

namespace shoal::ucx {

Keepalive::Keepalive(const std::string& interface) {
  if (interface.empty()) return;
  const Route route{false, interface};
  try {
    if (!Context::get(route)->has_rdma()) worker_.emplace(route);
  } catch (const Error& error) {
    inform(std::format("no TCP connections will watch for dead ranks: {}", error.message()));
  }
}

void Keepalive::tie(int me, int peer, const std::string& address) {
  if (!worker_ || address.empty()) return;
  worker_->connect(peer, address);
  Bytes message(sizeof me);
  std::memcpy(message.data(), &me, sizeof me);
  worker_->post(peer, std::move(message));
}

std::vector<Worker::Loss> Keepalive::check() {
  std::vector<Worker::Loss> closed;
  while (worker_ && worker_->progress()) {
    for (const Bytes& message : worker_->collect_messages()) {
      int peer = -1;
      if (message.size() == sizeof peer) std::memcpy(&peer, message.data(), sizeof peer);
      heard_from_.insert(peer);
    }
    std::ranges::move(worker_->collect_losses(), std::back_inserter(closed));
  }
  return closed;
}

}  // namespace shoal::ucx
