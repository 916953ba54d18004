#include "host/placement.h"

#include <random>
#include <set>

#include "mock_system.h"

namespace shoal::host {
namespace {

using testing::Setting;

// Core c has CPUs c and c + 1000, as Linux numbers a core's two threads.
std::vector<Core> machine(const std::vector<int>& cores_by_node) {
  std::vector<Core> cores;
  for (int node = 0; node < std::ssize(cores_by_node); ++node) {
    for (int core = 0; core < cores_by_node[node]; ++core) {
      cores.push_back({CpuSet().set(cores.size()).set(cores.size() + 1000), node});
    }
  }
  return cores;
}

std::vector<int> core_counts(const std::vector<int>& cores_by_node, int ranks) {
  std::vector<int> counts;
  for (const Share& share : divide(machine(cores_by_node), ranks)) counts.push_back(share.cores);
  return counts;
}

TEST(Placement, SharesAreAsEvenAsTheNodesAllow) {
  EXPECT_EQ(core_counts({16, 16}, 1), std::vector({32}));
  EXPECT_EQ(core_counts({16, 16}, 2), std::vector({16, 16}));
  EXPECT_EQ(core_counts({16, 16}, 3), std::vector({8, 8, 16}));
  EXPECT_EQ(core_counts({16}, 3), std::vector({5, 5, 6}));
  EXPECT_EQ(core_counts({8, 8, 8, 8}, 2), std::vector({16, 16}));
  EXPECT_EQ(core_counts({1, 15}, 2), std::vector({7, 8}));
}

TEST(Placement, RanksNeverShareACpuOrStraddleNodesWithoutNeed) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> sizes(1 + random() % 4);
    for (int& size : sizes) size = 1 + static_cast<int>(random() % 6);
    const auto cores = machine(sizes);
    const int ranks = 1 + static_cast<int>(random() % (2 * cores.size()));
    const auto shares = divide(cores, ranks);
    ASSERT_EQ(std::ssize(shares), ranks);
    CpuSet taken;
    for (const Share& share : shares) {
      ASSERT_TRUE(share.cpus.any() && (share.cpus & taken).none());
      taken |= share.cpus;
      std::set<int> nodes;
      for (const Core& core : cores) {
        const CpuSet common = core.cpus & share.cpus;
        if (common.any()) nodes.insert(core.numa_node);
        ASSERT_TRUE(ranks > std::ssize(cores) || common.none() || common == core.cpus);
      }
      ASSERT_TRUE(ranks < std::ssize(sizes) || nodes.size() == 1);
    }
  }
}

TEST(Placement, CrowdedRanksKeepAllCpusAndOneThread) {
  for (const Share& share : divide(machine({2}), 5)) {
    EXPECT_EQ(share.cpus.count(), 4);
    EXPECT_EQ(share.cores, 1);
  }
}

TEST(Placement, CoresComeFromTheTopologyAndTheMask) {
  const Setting topology("HWLOC_SYNTHETIC", "pack:2 [numa] core:4 pu:2");
  const auto cores = cores_in(parse_cpu_list("1-3,8-9"));
  ASSERT_EQ(cores.size(), 3);
  EXPECT_EQ(cores[0].cpus, parse_cpu_list("1"));
  EXPECT_EQ(cores[1].cpus, parse_cpu_list("2-3"));
  EXPECT_EQ(cores[1].numa_node, 0);
  EXPECT_EQ(cores[2].numa_node, 1);
}

class OnSixtyFourCores : public ::testing::Test {
 public:
  Placement place_rank(int rank, std::optional<int> threads = std::nullopt) {
    return place(affinities, rank, parse_cpu_list("0-63"), threads);
  }

  testing::MockSystem system;
  Setting root{"SHOAL_SYSTEM_ROOT", system.root().c_str()};
  Setting topology{"HWLOC_SYNTHETIC", "pack:2 [numa] core:32 pu:1"};
  std::vector<Affinity> affinities{4, Affinity{1, 1, 1}};
};

TEST_F(OnSixtyFourCores, FourRanksGetAQuarterEach) {
  EXPECT_EQ(place_rank(2).cpus, parse_cpu_list("32-47"));
  EXPECT_EQ(place_rank(2).threads, 16);
}

TEST_F(OnSixtyFourCores, ThreadsFollowTheQuotaOfEitherCgroupVersion) {
  system.write("proc/self/cgroup", "0::/");
  system.write("sys/fs/cgroup/cpu.max", "200000 100000");
  EXPECT_EQ(place_rank(0).threads, 1);
  system.write("proc/self/cgroup", "3:cpu,cpuacct:/");
  system.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "1300000");
  system.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(place_rank(0).threads, 3);
  affinities[2].container = affinities[3].container = 2;
  EXPECT_EQ(place_rank(0).threads, 6);
}

TEST_F(OnSixtyFourCores, OnlyRanksWithTheSameCpusDivideThem) {
  affinities[0].machine = 2;
  affinities[1].mask = 2;
  EXPECT_EQ(place_rank(1).cpus, std::nullopt);
  EXPECT_EQ(place_rank(1).threads, 64);
  EXPECT_EQ(place_rank(3).cpus, parse_cpu_list("32-63"));
}

TEST_F(OnSixtyFourCores, TheUsersChoicesAreKept) {
  EXPECT_EQ(place_rank(0, 4).threads, std::nullopt);
  EXPECT_EQ(place_rank(0, 4).cpus, parse_cpu_list("0-15"));
  EXPECT_EQ(place_rank(0, 32).cpus, std::nullopt);
  {
    const Setting off("SHOAL_BIND", "0");
    EXPECT_EQ(place_rank(0).cpus, std::nullopt);
    EXPECT_EQ(place_rank(0).threads, 16);
  }
  const Setting by_openmp("OMP_PROC_BIND", "close");
  EXPECT_EQ(place_rank(0).cpus, std::nullopt);
  EXPECT_EQ(place_rank(0).threads, std::nullopt);
}

}  // namespace
}  // namespace shoal::host
