#include "host/rdma_ports.h"

#include <unistd.h>

#include <cstdlib>
#include <format>

#include "host/system_files.h"

namespace shoal::host {
namespace {

namespace fs = std::filesystem;

// An unused entry reads as zeros or as the bare link-local prefix. One that belongs to another
// network namespace reads as zeros too, or cannot be read.
std::vector<Gid> valid_gids(const fs::path& port) {
  std::vector<Gid> gids;
  for (const std::string& index : names_in(port / "gids")) {
    const std::string address = first_line(port / "gids" / index);
    const std::size_t prefix = address.starts_with("fe80") ? 4 : 0;
    if (address.find_first_not_of("0:", prefix) == std::string::npos) continue;
    gids.push_back({std::atoi(index.c_str()), address, first_line(port / "gid_attrs/types" / index),
                    first_line(port / "gid_attrs/ndevs" / index)});
  }
  return gids;
}

std::string device_file_of(const std::string& device, const fs::path& root) {
  const fs::path files = root / "sys/class/infiniband_verbs";
  for (const std::string& name : names_in(files)) {
    if (first_line(files / name / "ibdev") == device) return "/dev/infiniband/" + name;
  }
  return "";
}

// What the ports of a device have in common.
RdmaPort read_device(const fs::path& device, const fs::path& root) {
  RdmaPort port;
  std::error_code ignored;
  port.driver = fs::read_symlink(device / "device/driver", ignored).filename();
  const std::string numa_node = first_line(device / "device/numa_node");
  if (!numa_node.empty()) port.numa_node = std::atoi(numa_node.c_str());
  port.local_cpus = parse_cpu_list(first_line(device / "device/local_cpulist"));
  port.device_file = device_file_of(device.filename(), root);
  port.is_accessible =
      !port.device_file.empty() &&
      access((root / fs::path(port.device_file).relative_path()).c_str(), R_OK | W_OK) == 0;
  return port;
}

}  // namespace

std::string RdmaPort::describe() const {
  std::string text =
      std::format("{} ({}, {:g} Gb/s", name, is_roce() ? "RoCE" : link_layer, gigabits);
  if (numa_node >= 0) text += std::format(", NUMA node {}", numa_node);
  for (const Gid& gid : gids) {
    text += std::format(", GID {} is {} on {}", gid.index, gid.type, gid.interface);
  }
  return text + ")";
}

std::vector<RdmaPort> rdma_ports(const fs::path& root) {
  std::vector<RdmaPort> ports;
  const fs::path devices = root / "sys/class/infiniband";
  for (const std::string& device : names_in(devices)) {
    const RdmaPort common = read_device(devices / device, root);
    for (const std::string& number : names_in(devices / device / "ports")) {
      const fs::path folder = devices / device / "ports" / number;
      RdmaPort& port = ports.emplace_back(common);
      port.name = std::format("{}:{}", device, number);
      const std::string state = first_line(folder / "state");  // "4: ACTIVE"
      port.state = state.substr(state.rfind(' ') + 1);
      port.link_layer = first_line(folder / "link_layer");
      const std::string rate = first_line(folder / "rate");  // "100 Gb/sec (4X EDR)"
      port.gigabits = std::max(0.0, std::atof(rate.c_str()));
      if (port.is_roce()) port.gids = valid_gids(folder);
    }
  }
  return ports;
}

}  // namespace shoal::host
