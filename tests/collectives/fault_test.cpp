#include <csignal>

#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The last of three ranks makes the odd call.
void expect_mismatch(const std::function<void(Communicator&, Output, bool)>& call,
                     const std::string& usual, const std::string& odd) {
  run_as_threads(3, [&](Communicator& comm) {
    const SharedBuffer buffer(sizeof(float) * 30'000);
    std::ranges::fill(buffer.as<float>(), comm.rank());
    EXPECT_THAT(
        error_of(ErrorKind::mismatch, [&] { call(comm, buffer.as<float>(), comm.rank() == 2); }),
        AllOf(HasSubstr("ranks disagree on call 1 of group \"default\""),
              HasSubstr("rank 0: " + usual), HasSubstr("rank 2: " + odd)));
    EXPECT_THAT(buffer.as<float>(), Each(comm.rank()));
    EXPECT_THAT(error_of(ErrorKind::mismatch, [&] { comm.barrier(); }), HasSubstr("has failed"));
  });
}

TEST(Mismatch, InCount) {
  expect_mismatch(
      [](auto& comm, Output data, bool odd) { comm.all_reduce(data.slice(0, odd ? 8 : 9000)); },
      "all_reduce(float32[9000], sum)", "all_reduce(float32[8], sum)");
  expect_mismatch(
      [](auto& comm, Output data, bool odd) { comm.broadcast(data.slice(0, odd ? 0 : 9), 1); },
      "broadcast(float32[9], root 1)", "broadcast(float32[0], root 1)");
}

TEST(Mismatch, InType) {
  expect_mismatch(
      [](auto& comm, Output data, bool odd) {
        comm.all_reduce(Output(data.data, 4, odd ? DataType::int32 : DataType::float32));
      },
      "all_reduce(float32[4], sum)", "all_reduce(int32[4], sum)");
}

TEST(Mismatch, InOperation) {
  expect_mismatch([](auto& comm, Output data,
                     bool odd) { comm.all_reduce(data, odd ? ReduceOp::max : ReduceOp::sum); },
                  "all_reduce(float32[30000], sum)", "all_reduce(float32[30000], max)");
}

TEST(Mismatch, InRoot) {
  expect_mismatch([](auto& comm, Output data, bool odd) { comm.broadcast(data, odd ? 2 : 0); },
                  "broadcast(float32[30000], root 0)", "broadcast(float32[30000], root 2)");
}

TEST(Mismatch, InKind) {
  expect_mismatch(
      [](auto& comm, Output data, bool odd) { odd ? comm.barrier() : comm.all_to_all(data, data); },
      "all_to_all(float32[30000])", "barrier()");
}

TEST(Mismatch, InUnevenCountsThatAddUpAlike) {
  expect_mismatch(
      [](auto& comm, Output data, bool odd) {
        const std::vector<Input> sends{data.slice(0, odd ? 1 : 2), data.slice(3, odd ? 3 : 2),
                                       data.slice(6, 2)};
        const std::vector<Output> receives{data.slice(10, 2), data.slice(12, 2), data.slice(14, 2)};
        comm.all_to_all(sends, receives);
      },
      "all_to_all(float32[6]), sending [2, 2, 2], receiving [2, 2, 2]",
      "all_to_all(float32[6]), sending [1, 3, 2]");
}

TEST(Mismatch, InLabel) {
  expect_mismatch(
      [](auto& comm, Output, bool odd) {
        comm.run([](Communicator& c) { c.barrier(); }, {std::nullopt, odd ? "saving" : "loading"});
      },
      "barrier(), for loading", "barrier(), for saving");
}

TEST(Mismatch, WhenOneRanksCallIsInvalid) {
  expect_mismatch([](auto& comm, Output data, bool odd) { comm.broadcast(data, odd ? 7 : 0); },
                  "broadcast(", "an invalid call: broadcast: the root is 7");
}

TEST(InvalidCalls, OnAllRanksLeaveTheGroupUsable) {
  run_as_threads(2, [](Communicator& comm) {
    std::vector<float> five(5);
    std::vector<int> ten(10);
    const auto complaint = [](const auto& call) {
      return error_of(ErrorKind::invalid_argument, call);
    };
    EXPECT_THAT(complaint([&] { comm.all_reduce(five, ReduceOp::bit_and); }),
                HasSubstr("bit_and is not defined for float32"));
    EXPECT_THAT(complaint([&] { comm.all_gather(five, ten); }), HasSubstr("mix float32 and int32"));
    EXPECT_THAT(complaint([&] { comm.all_to_all(five, five); }), HasSubstr("do not divide"));
    EXPECT_THAT(complaint([&] { comm.reduce_scatter(ten, ten); }), HasSubstr("room for 10"));
    EXPECT_THAT(complaint([&] { comm.all_gather(ten, std::vector<Output>{ten}); }),
                HasSubstr("a list has 1 arrays"));
    EXPECT_THAT(complaint([&] { comm.submit([](Communicator& c) { c.reject("no"); }).wait(); }),
                HasSubstr("no"));
    comm.barrier();
  });
}

TEST(Faults, AStalledRankIsNamedWithItsLastCall) {
  run_as_threads(3, [](Communicator& comm) {
    std::array value{1.0F};
    comm.all_reduce(value);
    comm.set_timeout(200ms);
    while (comm.rank() == 1 && !comm.failure()) std::this_thread::sleep_for(5ms);
    EXPECT_THAT(
        error_of(ErrorKind::timeout, [&] { comm.barrier(); }),
        HasSubstr("rank 1: the last call it reached is call 1, all_reduce(float32[1], sum)"));
  });
}

TEST(Faults, ARankThatLeftIsNamed) {
  run_as_threads(3, [](Communicator& comm) {
    if (comm.rank() == 1) return;
    EXPECT_THAT(error_of(ErrorKind::peer_lost, [&] { comm.barrier(); }),
                HasSubstr("rank 1 exited or left"));
  });
}

TEST(Faults, AnInterruptEndsEveryKindOfWait) {
  struct Interrupt {};
  static thread_local bool interrupted = false;
  GroupOptions options = timing_out_after(60s);
  options.check_interrupt = [] {
    if (interrupted) throw Interrupt();
  };
  const auto barrier = [](Communicator& c) { c.barrier(); };
  std::array value{0};
  for (const RankBody& wait :
       std::vector<RankBody>{barrier, [&](Communicator& c) { c.recv(value, 1); },
                             [&](Communicator& c) { c.submit(barrier).wait(); },
                             [&](Communicator& c) {
                               c.submit(barrier);
                               c.barrier();
                             }}) {
    run_as_threads(
        2,
        [&](Communicator& comm) {
          interrupted = comm.rank() == 0;
          if (interrupted) {
            EXPECT_THROW(wait(comm), Interrupt);
          }
          while (!comm.failure()) std::this_thread::sleep_for(5ms);
          EXPECT_THAT(comm.failure().value().what(),
                      HasSubstr("rank 0 of group \"default\" was interrupted"));
        },
        options);
  }
}

class Processes : public ::testing::Test {
  void SetUp() override {
#ifdef __SANITIZE_THREAD__
    GTEST_SKIP() << "TSan cannot see across processes";
#endif
  }
};

TEST_F(Processes, AKilledRankIsNamedThoughItsChildLivesOn) {
  const auto statuses = run_as_processes(4, [](Communicator& comm) {
    std::optional<Communicator> survivors = comm.split(comm.rank() == 2 ? -1 : 0);
    if (comm.rank() == 2) {
      if (fork() == 0) {
        while (!comm.failure()) std::this_thread::sleep_for(5ms);
        _exit(0);
      }
      comm.barrier();
      raise(SIGKILL);
    }
    std::array value{1};
    const auto wait = [&] {
      comm.barrier();
      comm.rank() == 0 ? (void)comm.recv(value, 1) : comm.barrier();
    };
    EXPECT_THAT(error_of(ErrorKind::peer_lost, wait),
                HasSubstr("rank 2 of group \"default\" died"));
    survivors.value().all_reduce(value);
    EXPECT_EQ(value[0], 3);
  });
  EXPECT_THAT(statuses, ElementsAre(0, 0, SIGKILL, 0));
}

TEST_F(Processes, ARankKilledMidTransferIsNamed) {
  for (const bool shared : {false, true}) {
    const auto statuses = run_as_processes(3, [&](Communicator& comm) {
      const SharedBuffer buffer(1 << 22);
      std::vector<float> ordinary(1 << 20);
      comm.barrier();
      if (comm.rank() == 1) ualarm(30'000, 0);
      const auto forever = [&] {
        while (true) comm.all_reduce(shared ? buffer.as<float>() : std::span(ordinary));
      };
      EXPECT_THAT(error_of(ErrorKind::peer_lost, forever), HasSubstr("rank 1"));
    });
    EXPECT_THAT(statuses, ElementsAre(0, SIGALRM, 0));
  }
}

TEST_F(Processes, AForkedChildCannotUseTheGroup) {
  const auto statuses = run_as_processes(2, [](Communicator& comm) {
    const Work work = comm.submit([](Communicator& c) { c.barrier(); });
    work.wait();
    const pid_t child = fork();
    if (child == 0) {
      const auto text = error_of(ErrorKind::invalid_argument, [&] { comm.barrier(); });
      {
        const Communicator dropped = std::move(comm);
      }
      _exit(text.find("forked child") == std::string::npos ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
    comm.barrier();
  });
  EXPECT_THAT(statuses, Each(0));
}

}  // namespace
}  // namespace shoal::testing
