#pragma once

#include <string>
#include <vector>

#include "host/locked_memory.h"
#include "host/rdma_ports.h"
#include "host/system_files.h"
#include "host/verbs.h"

namespace shoal::host {

struct RdmaSurvey {
  std::vector<RdmaPort> ports;
  Verbs verbs;
  LockedMemory locked_memory;
  // The ports that nothing speaks against, the locked-memory limit aside.
  std::vector<RdmaPort> usable;
  // Empty if there is no hardware, or if some port can be used: idle ports are common.
  std::vector<Problem> problems;
};

RdmaSurvey survey_rdma(const std::filesystem::path& root);

// What this process should use for RDMA, as far as the system tells without opening a device.
struct RdmaChoice {
  bool has_hardware = false;
  // The usable ports nearest to the CPUs that it may run on, as UCX names them: "mlx5_0:1".
  std::vector<std::string> ports;
  // The same for a log, with each port's link layer, rate and usable GIDs.
  std::string description;
  // Why the hardware cannot be used, and the fix. Empty if nothing is known against it.
  std::string problem;
};

RdmaChoice choose_rdma(const std::filesystem::path& root = system_root(),
                       const CpuSet& cpus = allowed_cpus());

}  // namespace shoal::host
