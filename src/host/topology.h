#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "host/cpus.h"

namespace shoal::host {

struct NumaNode {
  int index = 0;
  std::string cpus;  // "0-15,32-47"
  std::uint64_t bytes = 0;
};

struct GpuLink {
  std::string kind;  // "NVLink" or "XGMI"
  std::string peer;  // A GPU's address, "switch" or "CPU".
  double gigabytes_per_second = 0;
};

struct Gpu {
  std::string address;  // On the PCI bus: "0000:3b:00.0".
  std::string vendor;   // "NVIDIA", "AMD" or "Intel"
  std::string model;
  int numa_node = -1;  // If it is near exactly one.
  // hwloc learns of links from the vendor's library, through a plugin that many builds lack.
  bool are_links_known = false;
  std::vector<GpuLink> links;
};

// The part of the machine that this process's control group may use.
struct Topology {
  std::string cpu_model;
  int cores = 0;
  std::vector<NumaNode> numa_nodes;
  std::vector<Gpu> gpus;
};

// Asks hwloc, which reads another machine's description if HWLOC_XMLFILE names one.
Topology read_topology();

struct Core {
  CpuSet cpus;  // Its hardware threads.
  int numa_node = 0;
};

// The cores that have a CPU in `mask`, with those CPUs only. Neighbours are next to each other.
std::vector<Core> cores_in(const CpuSet& mask);

}  // namespace shoal::host
