#pragma once

#include <string>

namespace shoal::ucx {

// Which devices to use, unless the user's UCX_* variables say otherwise.
struct Route {
  bool rdma = false;
  std::string devices;      // Separated by commas.
  std::string keepalive{};  // Beside RDMA, the interface for a Keepalive.
};

// UCX 1.20, which Open MPI's wheel brings along, looks for a route to a random address when the
// peer is on loopback. This loads the library.
bool can_use_loopback();

}  // namespace shoal::ucx
