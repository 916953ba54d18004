#pragma once

#include <optional>
#include <string>
#include <vector>

#include "host/rdma.h"
#include "host/topology.h"
#include "transport/ucx/library.h"

namespace shoal::doctor {

// What bears on Shoal's speed on this machine, as this process sees it.
struct Machine {
  host::Topology topology;
  std::vector<std::string> cpu_features;  // Those that matter to training, by the kernel's names.
  std::string kernels;                    // The instruction set that Shoal's kernels run with.
  std::size_t allowed_cpus = 0;
  std::optional<double> cpu_quota;
  std::optional<int> threads;  // OMP_NUM_THREADS
  host::RdmaSurvey rdma;
  std::optional<ucx::Facts> ucx;
  std::string ucx_error;  // Why there are no facts.
};

Machine examine_machine();

std::vector<host::Problem> problems_of(const Machine& machine);

}  // namespace shoal::doctor
