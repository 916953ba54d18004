#include <future>

#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Jobs, RunInOrderWithBlockingCalls) {
  run_as_threads(3, [](Communicator& comm) {
    std::array<std::uint64_t, 1> value{1};
    std::uint64_t expected = 1;
    std::vector<Work> works;
    for (std::uint64_t i = 0; i < 600; ++i) {
      const auto step = [&value, i](Communicator& c) {
        value[0] += i;
        c.all_reduce(value);
      };
      expected = (expected + i) * 3;
      if ((i + comm.rank()) % 5 == 0) {
        comm.run(step);
      } else {
        works.push_back(comm.submit(step));
        if (i % 7 == 0) works.back().wait();
      }
    }
    for (const Work& work : works) work.wait();
    EXPECT_EQ(value[0], expected);
  });
}

TEST(Jobs, FromSeveralThreadsDoNotInterleave) {
  run_as_threads(2, [](Communicator& comm) {
    on_threads(4, [&](int) {
      for (int i = 0; i < 200; ++i) {
        comm.run([](Communicator& c) {
          std::array value{1};
          c.all_reduce(value);
          c.barrier();
          EXPECT_EQ(value[0], 2);
        });
      }
    });
    EXPECT_EQ(comm.calls(), 1600);
  });
}

TEST(Jobs, CallbacksMayWaitForLaterJobs) {
  run_as_threads(2, [](Communicator& comm) {
    std::array value{1};
    const auto twice = [&](Communicator& c) { c.all_reduce(value); };
    std::promise<void> finished;
    comm.submit(twice).then([&](const std::exception_ptr&) {
      std::promise<void> inner;
      comm.submit(twice).then([&](const std::exception_ptr&) { inner.set_value(); });
      inner.get_future().wait();
      finished.set_value();
    });
    finished.get_future().wait();
    comm.close();
    EXPECT_EQ(value[0], 4);
  });
}

TEST(Jobs, FinishBeforeTheGroupCloses) {
  run_as_threads(2, [](Communicator& comm) {
    std::vector<int> values(100'000, 1);
    if (comm.rank() == 1) std::this_thread::sleep_for(100ms);
    const Work work = comm.submit([&](Communicator& c) { c.all_reduce(values); });
    comm.close();
    EXPECT_TRUE(work.done());
    EXPECT_EQ(values.back(), 2);
    EXPECT_THAT(error_of(ErrorKind::aborted, [&] { comm.barrier(); }), HasSubstr("closed"));
  });
}

TEST(Jobs, AreCancelledWhenTheGraceRunsOut) {
  run_as_threads(2, [](Communicator& comm) {
    std::array value{0};
    const Work work =
        comm.rank() == 0 ? comm.submit([](Communicator& c) { c.barrier(); }) : comm.irecv(value, 0);
    if (comm.rank() == 0) {
      EXPECT_FALSE(work.wait_for(20ms));
      comm.close(20ms);
    }
    EXPECT_THAT(error_of(ErrorKind::aborted, [&] { work.wait(); }), HasSubstr("calls unfinished"));
  });
}

TEST(Jobs, ThatThrowFailTheGroup) {
  run_as_threads(2, [](Communicator& comm) {
    if (comm.rank() == 0) {
      EXPECT_THAT(error_of(ErrorKind::aborted, [&] { comm.barrier(); }),
                  HasSubstr("rank 1 aborted group \"default\": out of luck"));
    } else {
      const Work work = comm.submit([](Communicator&) { throw std::range_error("out of luck"); });
      EXPECT_THROW(work.wait(), std::range_error);
    }
  });
}

TEST(Split, OrdersEachColorByKey) {
  run_as_threads(6, [](Communicator& comm) {
    const int color = comm.rank() == 5 ? -1 : comm.rank() % 2;
    std::optional<Communicator> part = comm.split(color, -comm.rank());
    ASSERT_EQ(part.has_value(), color >= 0);
    if (part) {
      std::vector<int> members(part->size());
      part->all_gather(std::array{comm.rank()}, members);
      EXPECT_EQ(members, (color == 0 ? std::vector{4, 2, 0} : std::vector{3, 1}));
      EXPECT_EQ(part->split(part->rank()).value().size(), 1);
    }
    comm.barrier();
  });
}

TEST(Split, RanksMayExitAsSoonAsTheyHaveTheirGroup) {
  for (int attempt = 0; attempt < 5; ++attempt) {
    EXPECT_THAT(run_as_processes(8, [](Communicator& comm) { comm.split(0); }), ::testing::Each(0));
  }
}

TEST(Split, GroupsRunSideBySide) {
  run_as_threads(3, [](Communicator& comm) {
    std::array groups{comm.split(0), comm.split(0)};
    on_threads(2, [&](int index) {
      for (int i = 0; i < 200; ++i) {
        std::array value{index + i};
        groups[index].value().all_reduce(value);
        ASSERT_THAT(value, ElementsAre(3 * (index + i)));
      }
    });
  });
}

}  // namespace
}  // namespace shoal::testing
