#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "host/rdma.h"
#include "host/topology.h"
#include "host/ucx_facts.h"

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
  std::optional<host::UcxFacts> ucx;
  std::string ucx_error;  // Why there are no facts.
};

// The arguments come from the layers that know: kernels::target_name() and ucx::survey.
Machine examine_machine(std::string_view kernels,
                        const std::function<host::UcxFacts()>& survey_ucx);

std::vector<host::Problem> problems_of(const Machine& machine);

}  // namespace shoal::doctor
