#pragma once

#include <format>
#include <fstream>

#include "ranks.h"

namespace shoal::testing {

// A folder that stands for "/". It starts with the verbs libraries, the right to lock memory, and
// no RDMA device.
class MockSystem {
 public:
  MockSystem() {
    write("etc/ld.so.conf.d/arch.conf", "# Multiarch support\n/usr/lib/arch");
    write("usr/lib/arch/libibverbs.so.1.14.44.0", "");
    std::filesystem::create_symlink("libibverbs.so.1.14.44.0",
                                    root() / "usr/lib/arch/libibverbs.so.1");
    write("usr/lib/arch/libibverbs/libmlx5-rdmav34.so", "");
    write("proc/self/status", "Name:\ttest\nCapEff:\t0000000000004000");
  }

  [[nodiscard]] const std::filesystem::path& root() const { return folder_.path(); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root() / path).parent_path());
    std::ofstream(root() / path) << text << '\n';
  }
  void remove(const std::string& path) const { std::filesystem::remove_all(root() / path); }

  // Makes mlx5_<number>, with one active port. NUMA node n has CPUs 4n to 4n + 3.
  void add_device(int number, const std::string& link_layer = "InfiniBand", int numa_node = 0,
                  int gigabits = 200) const {
    const std::string device = std::format("sys/class/infiniband/mlx5_{}/", number);
    write(device + "device/numa_node", std::to_string(numa_node));
    write(device + "device/local_cpulist", std::format("{}-{}", 4 * numa_node, 4 * numa_node + 3));
    std::filesystem::create_symlink("../../bus/pci/drivers/mlx5_core",
                                    root() / device / "device/driver");
    write(port(number) + "state", "4: ACTIVE");
    write(port(number) + "link_layer", link_layer);
    write(port(number) + "rate", std::format("{} Gb/sec (4X HDR)", gigabits));
    for (int index = 0; index < 16; ++index) {
      write(port(number) + std::format("gids/{}", index),
            "0000:0000:0000:0000:0000:0000:0000:0000");
    }
    write(std::format("sys/class/infiniband_verbs/uverbs{}/ibdev", number),
          std::format("mlx5_{}", number));
    write(std::format("dev/infiniband/uverbs{}", number), "");
  }

  void add_gid(int number, int index) const {
    write(port(number) + std::format("gids/{}", index), "0000:0000:0000:0000:0000:ffff:c000:0201");
    write(port(number) + std::format("gid_attrs/types/{}", index),
          index % 2 == 0 ? "IB/RoCE v1" : "RoCE v2");
    write(port(number) + std::format("gid_attrs/ndevs/{}", index), "net1");
  }

  static std::string port(int number) {
    return std::format("sys/class/infiniband/mlx5_{}/ports/1/", number);
  }

 private:
  ScratchFolder folder_;
};

}  // namespace shoal::testing
