#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "host/cpus.h"

namespace shoal::host {

// An address of a RoCE port. Indexes differ between hosts and containers, and tables have holes.
struct Gid {
  int index = 0;
  std::string address;
  std::string type;       // "RoCE v2"
  std::string interface;  // "eth0"
};

struct RdmaPort {
  std::string name;        // As UCX spells it: "mlx5_0:1".
  std::string driver;      // The kernel's: "mlx5_core". Empty for a software device.
  std::string state;       // "ACTIVE", "INIT", "DOWN"
  std::string link_layer;  // "InfiniBand" or "Ethernet"
  double gigabits = 0;
  int numa_node = -1;
  CpuSet local_cpus;        // None if the system does not say.
  std::vector<Gid> gids;    // The valid ones, for RoCE only.
  std::string device_file;  // "/dev/infiniband/uverbs0". Empty if the kernel offers none.
  bool is_accessible = false;

  [[nodiscard]] bool is_active() const { return state == "ACTIVE"; }
  [[nodiscard]] bool is_roce() const { return link_layer == "Ethernet"; }
  // "mlx5_0:1 (RoCE, 100 Gb/s, NUMA node 0, GID 5 is RoCE v2 on eth0)"
  [[nodiscard]] std::string describe() const;
};

// Every port that sysfs shows.
std::vector<RdmaPort> rdma_ports(const std::filesystem::path& root);

}  // namespace shoal::host
