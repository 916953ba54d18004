#pragma once

#include <string>
#include <vector>

namespace shoal::host {

// What this process should use for RDMA, as far as the system tells without opening a device.
struct RdmaChoice {
  bool has_hardware = false;
  // The active ports nearest to the CPUs that it may run on, as UCX names them: "mlx5_0:1".
  std::vector<std::string> ports;
  // The same for a log, with each port's link layer, rate and usable GIDs.
  std::string description;
  // Why the hardware cannot be used, and the fix. Empty if nothing is known against it.
  std::string problem;
};

RdmaChoice choose_rdma();

}  // namespace shoal::host
