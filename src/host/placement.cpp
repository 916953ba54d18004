#include "host/placement.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <map>

#include "base/settings.h"
#include "host/interfaces.h"
#include "host/system_files.h"

namespace shoal::host {
namespace {

void deal(std::span<const Core> cores, std::size_t ranks, std::vector<Share>& shares) {
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    Share& share = shares.emplace_back(Share{{}, 0});
    for (auto at = rank * cores.size() / ranks; at < (rank + 1) * cores.size() / ranks; ++at) {
      share.cpus |= cores[at].cpus;
      ++share.cores;
    }
  }
}

std::vector<Core> single_cpus(std::span<const Core> cores) {
  std::vector<Core> cpus;
  for (const Core& core : cores) {
    for (std::size_t cpu = 0; cpu < core.cpus.size(); ++cpu) {
      if (core.cpus[cpu]) cpus.push_back({CpuSet().set(cpu), core.numa_node});
    }
  }
  return cpus;
}

bool user_binds_threads() {
  const std::string bind = environment_value("OMP_PROC_BIND").value_or("false");
  const std::string intel = environment_value("KMP_AFFINITY").value_or("none");
  return (bind != "false" && bind != "FALSE") || (intel != "none" && intel != "disabled") ||
         environment_value("OMP_PLACES") || environment_value("GOMP_CPU_AFFINITY");
}

// As the process was started: what it has set since is not there.
bool was_started_with(const std::string& process, const std::string& variable) {
  std::ifstream environment("/proc/" + process + "/environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with(variable + "=")) return true;
  }
  return false;
}

// torchrun sets OMP_NUM_THREADS=1 for its ranks unless it was itself started with a value.
bool is_torchruns_default() {
  constexpr const char* mark = "TORCHELASTIC_RUN_ID";
  if (environment_value("OMP_NUM_THREADS") != "1" || !was_started_with("self", mark)) return false;
  std::string process = "self";
  while (was_started_with(process, mark)) {
    if (!was_started_with(process, "OMP_NUM_THREADS")) return false;
    process = field_of("/proc/" + process + "/status", "PPid").value_or("0");
  }
  return !was_started_with(process, "OMP_NUM_THREADS");
}

}  // namespace

std::vector<Share> divide(std::span<const Core> cores, int ranks) {
  if (ranks > std::ssize(cores)) {
    const std::vector<Core> cpus = single_cpus(cores);
    if (ranks <= std::ssize(cpus)) return divide(cpus, ranks);
    Share all;
    for (const Core& core : cores) all.cpus |= core.cpus;
    return std::vector(ranks, all);
  }
  struct Node {
    std::vector<Core> cores;
    std::size_t ranks = 0;
  };
  std::map<int, Node> nodes;
  for (const Core& core : cores) nodes[core.numa_node].cores.push_back(core);
  std::vector<Share> shares;
  if (ranks < std::ssize(nodes)) {
    deal(cores, ranks, shares);
    return shares;
  }
  // The slowest rank sets the pace, so each goes to the node where it gets the most cores.
  for (int rank = 0; rank < ranks; ++rank) {
    ++std::ranges::max_element(nodes, {}, [](const auto& node) {
        return static_cast<double>(node.second.cores.size()) /
               static_cast<double>(node.second.ranks + 1);
      })->second.ranks;
  }
  for (const auto& [index, node] : nodes) deal(node.cores, node.ranks, shares);
  return shares;
}

Affinity Affinity::mine() {
  const std::hash<std::string> hash;
  return {hash(kernel_id()), hash(kernel_id() + host_name()), std::hash<CpuSet>()(allowed_cpus())};
}

Placement place(std::span<const Affinity> affinities, int rank, const CpuSet& mask,
                std::optional<int> chosen_threads) {
  // OpenMP has then already narrowed this thread's mask to one place.
  if (user_binds_threads()) return {};
  const Affinity& mine = affinities[rank];
  const auto has_my_cpus = [&](const Affinity& affinity) {
    return affinity.machine == mine.machine && affinity.mask == mine.mask;
  };
  const auto sharers = static_cast<int>(std::ranges::count_if(affinities, has_my_cpus));
  Share share{mask, 1};
  // Reading the topology takes milliseconds, which ranks that crowd their CPUs can save.
  if (mask.count() > 1 && sharers <= static_cast<int>(mask.count())) {
    share =
        divide(cores_in(mask), sharers)[std::ranges::count_if(affinities.first(rank), has_my_cpus)];
  }

  Placement placement;
  const bool may_bind = setting<bool>("SHOAL_BIND");
  if (may_bind && share.cpus != mask &&
      chosen_threads.value_or(1) <= static_cast<int>(share.cpus.count())) {
    placement.cpus = share.cpus;
  }
  if (chosen_threads) return placement;
  placement.threads = share.cores;
  if (const auto quota = cpu_quota(system_root())) {
    const auto neighbours = std::ranges::count(affinities, mine.container, &Affinity::container);
    placement.threads =
        std::clamp(static_cast<int>(*quota / static_cast<double>(neighbours)), 1, share.cores);
  }
  return placement;
}

void bind_process(const CpuSet& cpus) {
  std::array<cpu_set_t, CpuSet().size() / CPU_SETSIZE> mask{};
  for (std::size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    if (cpus[cpu]) CPU_SET_S(cpu, sizeof mask, mask.data());
  }
  // A thread may have ended since, and a sandbox may forbid this. Neither should stop the job.
  for (const std::string& thread : names_in("/proc/self/task")) {
    sched_setaffinity(std::stoi(thread), sizeof mask, mask.data());
  }
}

std::optional<int> threads_in_environment() {
  // torch prefers the first.
  auto count = environment_value("MKL_NUM_THREADS");
  if (!count && !is_torchruns_default()) count = environment_value("OMP_NUM_THREADS");
  if (!count) return std::nullopt;
  return std::max(1, std::atoi(count->c_str()));
}

}  // namespace shoal::host
