#pragma once

#include <string>

namespace shoal::ucx {

// Which devices to use, unless the user's UCX_* variables say otherwise.
struct Route {
  bool rdma = false;
  std::string devices;     // Separated by commas.
  std::string tripwire{};  // Beside RDMA, the interface for a Tripwire.
};

}  // namespace shoal::ucx
