// What is particular to groups that span nodes. The other tests run across nodes too.

#include <bit>
#include <csignal>

#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

struct NodeTraffic {
  std::uint64_t bytes = 0;          // Of all its ranks.
  std::uint64_t busiest_bytes = 0;  // Of one.
  std::uint64_t rounds = 0;         // Of its leader.
};

// What `call` sends from each node.
std::vector<NodeTraffic> measure(Communicator& comm, const std::function<void()>& call) {
  const Traffic before = comm.stats().network;
  call();
  const Traffic after = comm.stats().network;
  std::vector<std::uint64_t> all(2L * comm.size());
  comm.all_gather(std::array{after.bytes_sent - before.bytes_sent, after.rounds - before.rounds},
                  all);
  std::vector<NodeTraffic> nodes(comm.nodes());
  for (int rank = 0; rank < comm.size(); ++rank) {
    NodeTraffic& node = nodes[comm.node_of(rank)];
    node.bytes += all[2L * rank];
    node.busiest_bytes = std::max(node.busiest_bytes, all[2L * rank]);
    node.rounds = std::max(node.rounds, all[2L * rank + 1]);
  }
  return nodes;
}

// The formulas of docs/architecture.md.
TEST(Cluster, SixteenNodesSendWhatTheFormulasSay) {
  if (is_sanitized) GTEST_SKIP() << "too slow under a sanitizer";
  constexpr std::size_t nodes = 16;
  constexpr std::size_t per_node = 4;
  constexpr std::size_t check_rounds = 4;
  constexpr std::size_t header = 72;
  constexpr std::size_t bytes = 1 << 20;
  constexpr std::size_t share = bytes / nodes * (nodes - 1);
  const Setting split("SHOAL_SPLIT", "16");
  const auto statuses = run_as_processes(nodes * per_node, [&](Communicator& comm) {
    const auto expect = [&](const std::function<void()>& call, std::size_t eager_payload,
                            std::size_t data, std::size_t phases) {
      for (const NodeTraffic& node : measure(comm, call)) {
        const std::size_t check = (nodes - 1) * (header + eager_payload);
        EXPECT_EQ(node.bytes, check + data);
        EXPECT_EQ(node.busiest_bytes, check + data / per_node);
        EXPECT_EQ(node.rounds, check_rounds + phases);
      }
    };
    std::vector<float> whole(bytes / sizeof(float), 1);
    std::vector<float> part(whole.size() / comm.size());

    expect([&] { comm.barrier(); }, 0, 0, 0);
    expect([&] { comm.all_reduce(std::span(whole).first(256)); }, 8 + 1024, 0, 0);
    // Leaders 1, 2, 4 and 8 nodes away on either side.
    EXPECT_EQ(comm.stats().network.connections, comm.rank() % per_node == 0 ? 7 : 0);

    std::ranges::fill(whole, 1);
    expect([&] { comm.all_reduce(whole); }, 0, 2 * share, 2);
    expect([&] { comm.reduce_scatter(whole, part); }, 0, share, 1);
    expect([&] { comm.all_gather(part, whole); }, 0, share, 1);
    EXPECT_THAT(whole, Each(64 * 64));
    EXPECT_EQ(comm.stats().network.connections, nodes - 1);

    for (const NodeTraffic& node : measure(comm, [&] { comm.broadcast(whole, 5); })) {
      EXPECT_LE(node.bytes, bytes + (nodes - 1) * (header + 8 * per_node));
    }
  });
  EXPECT_THAT(statuses, Each(0));
}

TEST(Cluster, AChildForkedWhileUcxRunsIsToldWhyItCannotUseIt) {
  if (is_sanitized) GTEST_SKIP() << "sanitizers refuse threads in the child of a process with some";
  const Setting split("SHOAL_SPLIT", "2");
  const auto statuses = run_as_processes(2, [](Communicator& comm) {
    const ScratchFolder folder;
    const pid_t child = fork();
    if (child == 0) {
      on_threads(2, [&](int rank) {
        FileStore store(folder.path());
        EXPECT_THAT(error_of(ErrorKind::system, [&] { Communicator(store, rank, 2); }),
                    HasSubstr("was forked"));
      });
      _exit(HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    comm.barrier();
  });
  EXPECT_THAT(statuses, Each(0));
}

TEST(Cluster, NodesOfUnequalSizeSendTheSame) {
  const Setting split("SHOAL_SPLIT", "0,1,0,0,2,1");
  run_as_threads(6, [](Communicator& comm) {
    std::vector<float> values(3 << 16);
    for (const NodeTraffic& node : measure(comm, [&] { comm.all_reduce(values); })) {
      EXPECT_EQ(node.bytes, 2 * 72 + 2 * (2 << 16) * sizeof(float));
    }
  });
}

TEST(Cluster, TellsNodesAndTransports) {
  const Setting split("SHOAL_SPLIT", " 7, 3 ,7");
  run_as_threads(3, [](Communicator& comm) {
    EXPECT_THAT((std::array{comm.node_of(0), comm.node_of(1), comm.node_of(2)}),
                ElementsAre(0, 1, 0));
    for (int peer = 0; peer < 3; ++peer) {
      EXPECT_THAT(comm.transport_to(peer),
                  HasSubstr(comm.node_of(peer) == comm.node_of(comm.rank()) ? "shm" : "/"));
    }
    EXPECT_EQ(comm.split(comm.rank() % 2).value().nodes(), 1);
    EXPECT_EQ(comm.split(comm.rank() / 2).value().nodes(), comm.rank() < 2 ? 2 : 1);
    error_of(ErrorKind::invalid_argument, [&] { (void)comm.node_of(3); });
  });
}

TEST(Cluster, TheMeanOfHalvesDoesNotOverflowOnTheWay) {
  const Setting split("SHOAL_SPLIT", "0,0,0,1");
  run_as_threads(4, [](Communicator& comm) {
    for (const int count : {1, 100'000}) {
      constexpr std::uint16_t large = 0x7B00;  // 57,344
      std::vector<std::uint16_t> values(count, large);
      comm.all_reduce(Output(values.data(), count, DataType::float16), ReduceOp::avg);
      EXPECT_THAT(values, Each(large));
    }
  });
}

TEST(Cluster, AStoreServesOneLayoutAfterAnother) {
  const ScratchFolder folder;
  for (const char* layout : {"2", "1", "3", "0,1,0"}) {
    const Setting split("SHOAL_SPLIT", layout);
    on_threads(3, [&](int rank) {
      for (int round = 0; round < 3; ++round) {
        FileStore store(folder.path());
        std::array value{rank};
        Communicator(store, rank, 3, timing_out_after(30s)).all_reduce(value);
        EXPECT_EQ(value[0], 3);
      }
    });
  }
}

TEST(Cluster, NamesTheRanksThatNeverCame) {
  const Setting split("SHOAL_SPLIT", "4");
  const ScratchFolder folder;
  on_threads(2, [&](int rank) {
    FileStore store(folder.path());
    EXPECT_THAT(error_of(ErrorKind::timeout,
                         [&] { Communicator(store, rank, 4, timing_out_after(300ms)); }),
                HasSubstr("rank 2, rank 3 did not join"));
  });
}

TEST(Cluster, RefusesBadSettings) {
  const ScratchFolder folder;
  FileStore store(folder.path());
  for (const char* value : {"0", "two", "1,-1", "2x"}) {
    const Setting split("SHOAL_SPLIT", value);
    EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { Communicator(store, 0, 1); }),
                HasSubstr("SHOAL_SPLIT is"));
  }
  const Setting split("SHOAL_SPLIT", "2");
  const Setting interfaces("SHOAL_INTERFACES", "nonesuch0");
  on_threads(2, [&](int rank) {
    FileStore own(folder.path());
    EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { Communicator(own, rank, 2); }),
                AllOf(HasSubstr("nonesuch0"), HasSubstr("lo (127.0.0.1)")));
  });
}

class ClusterFault : public ::testing::TestWithParam<int> {
  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "TSan cannot see across processes";
#endif
  }

  // The victims lead a node, follow in one, and are alone on one.
  Setting split_{"SHOAL_SPLIT", "0,1,1,2,3,0"};
};

TEST_P(ClusterFault, AKilledRankIsNamedEverywhereThoughItsChildLivesOn) {
  const int victim = GetParam();
  const auto statuses = run_as_processes(6, [&](Communicator& comm) {
    std::vector<float> values(1 << 20);
    comm.all_reduce(values);
    if (comm.rank() == victim) {
      // It ends with the test, and the group's timeout is longer than any test should take.
      const pid_t test = getppid();
      if (fork() == 0) {
        for (int naps = 0; naps < 1000 && kill(test, 0) == 0; ++naps) usleep(10'000);
        _exit(0);
      }
      ualarm(20'000, 0);
    }
    comm.set_timeout(5s);
    const auto forever = [&] {
      while (true) comm.all_reduce(values);
    };
    EXPECT_THAT(error_of(ErrorKind::peer_lost, forever),
                HasSubstr("rank " + std::to_string(victim) + " of group \"default\" died"));
    EXPECT_EQ(comm.failure().value().dead_rank(), victim);
  });
  for (int rank = 0; rank < 6; ++rank) EXPECT_EQ(statuses[rank], rank == victim ? SIGALRM : 0);
}

TEST_P(ClusterFault, AStoppedRankIsNamedEverywhere) {
  const int victim = GetParam();
  const auto statuses = run_as_processes(6, [&](Communicator& comm) {
    std::array pid{getpid()};
    comm.broadcast(pid, victim);
    if (comm.rank() == victim) raise(SIGSTOP);
    // The rank that waits least knows nothing of the victim.
    comm.set_timeout(comm.rank() == 5 ? 200ms : 20s);
    const auto forever = [&] {
      while (true) comm.barrier();
    };
    EXPECT_THAT(error_of(ErrorKind::timeout, forever),
                HasSubstr("Missing:\n  rank " + std::to_string(victim) + ": "));
    if (comm.rank() == 5) {
      std::this_thread::sleep_for(200ms);
      kill(pid[0], SIGCONT);
    }
  });
  EXPECT_THAT(statuses, Each(0));
}

INSTANTIATE_TEST_SUITE_P(Victims, ClusterFault, ::testing::Values(1, 2, 3));

}  // namespace
}  // namespace shoal::testing
