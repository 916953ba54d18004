#include "host/cpus.h"

#include <sched.h>

#include <fstream>

#include "ranks.h"

namespace shoal::testing {
namespace {

class CpuQuota : public ::testing::Test {
 protected:
  void write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root_.path() / path).parent_path());
    std::ofstream(root_.path() / path) << text;
  }
  std::optional<double> quota() { return host::cpu_quota(root_.path()); }

  ScratchFolder root_;
};

TEST_F(CpuQuota, IsTheLeastOfAnyAncestorInV2) {
  write("proc/self/cgroup", "0::/pods/pod/container\n");
  write("sys/fs/cgroup/pods/pod/container/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pods/pod/cpu.max", "250000 100000\n");
  write("sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  EXPECT_EQ(quota(), 2.5);
}

TEST_F(CpuQuota, IsFoundAtTheTopInAV1Container) {
  write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota(), 2);
}

TEST_F(CpuQuota, IsAbsentWithoutALimit) {
  EXPECT_EQ(quota(), std::nullopt);
  write("proc/self/cgroup", "4:cpu:/\n0::/\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu.max", "max 100000\n");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST(AllowedCpus, FollowTheAffinityMask) {
  on_threads(1, [](int) {
    const int cpu = sched_getcpu();
    cpu_set_t one{};
    CPU_SET(cpu, &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(host::allowed_cpus(), host::CpuSet().set(cpu));
  });
}

}  // namespace
}  // namespace shoal::testing
