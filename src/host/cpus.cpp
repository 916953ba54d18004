#include "host/cpus.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>
#include <string>

#include "base/fail.h"

namespace shoal::host {
namespace {

namespace fs = std::filesystem;

// No limit is spelt "max" in v2 and -1 in v1.
std::optional<double> quota_in(const fs::path& group) {
  long quota = 0;
  long period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

CpuSet allowed_cpus() {
  CpuSet cpus;
  std::array<cpu_set_t, CpuSet().size() / CPU_SETSIZE> mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) fail_system("read the CPU affinity");
  for (std::size_t cpu = 0; cpu < cpus.size(); ++cpu) {
    cpus[cpu] = CPU_ISSET_S(cpu, sizeof mask, mask.data());
  }
  return cpus;
}

CpuSet parse_cpu_list(const std::string& text) {
  CpuSet cpus;
  std::istringstream list(text);
  for (std::size_t first = 0; list >> first; list.ignore()) {
    std::size_t last = first;
    if (list.peek() == '-') list.ignore() >> last;
    for (std::size_t cpu = first; cpu <= last && cpu < cpus.size(); ++cpu) cpus.set(cpu);
  }
  return cpus;
}

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> least;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (getline(memberships, id, ':') && getline(memberships, controllers, ':') &&
         getline(memberships, path)) {
    const bool unified = controllers.empty();
    if (!unified && !("," + controllers + ",").contains(",cpu,")) continue;
    // Any ancestor may set the limit, and a container sees its own group as the top one.
    const fs::path top = root / "sys/fs/cgroup" / (unified ? "" : "cpu");
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (const auto quota = quota_in(top / group))
        least = std::min(*quota, least.value_or(*quota));
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace shoal::host
