// Which CPUs, and how many threads, each rank of a machine gets.

#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "host/topology.h"

namespace shoal::host {

struct Share {
  CpuSet cpus;
  int cores = 1;
};

// No two ranks get the same core, and if there are as many ranks as NUMA nodes or more, none gets
// cores of two nodes. With too few cores they get CPUs, and with too few CPUs all get all.
std::vector<Share> divide(std::span<const Core> cores, int ranks);

// Where a rank may run, as it tells the others. It has one size on all.
struct Affinity {
  static Affinity mine();

  std::uint64_t machine;
  std::uint64_t container;
  std::uint64_t mask;
};

struct Placement {
  std::optional<CpuSet> cpus;  // Unless the rank keeps those that it has.
  std::optional<int> threads;  // Unless the user has chosen.
};

// Ranks that have the same CPUs of a machine divide them, so a launcher's binding is kept. Those of
// a container divide its quota. `mask` has this rank's CPUs, and `chosen_threads` the user's count.
Placement place(std::span<const Affinity> affinities, int rank, const CpuSet& mask,
                std::optional<int> chosen_threads);

// Moves every thread of this process.
void bind_process(const CpuSet& cpus);

// The thread count that the user has put in the environment. torchrun's own default is not one.
std::optional<int> threads_in_environment();

}  // namespace shoal::host
