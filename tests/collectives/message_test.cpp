#include <numeric>
#include <random>
#include <set>

#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::vector<int> message(int from, int to, int index) {
  std::mt19937 random(from * 10'000 + to * 100 + index);
  std::vector<int> values(random() % (200'000 >> (2 * (random() % 10)) | 1));
  std::iota(values.begin(), values.end(), static_cast<int>(random() % 1000));
  return values;
}

TEST(Messages, ArriveWhateverOrderTheirTagsAreAskedForIn) {
  constexpr int messages = 24;
  constexpr int tags = 4;
  for (const int size : {1, 2, 3, 5}) {
    run_as_threads(size, [&](Communicator& comm) {
      std::map<std::pair<int, int>, std::vector<int>> sent;
      std::map<std::pair<int, int>, std::vector<int>> received;
      std::vector<Work> works;
      for (int peer = 0; peer < size; ++peer) {
        for (int i = 0; i < messages; ++i) {
          sent[{peer, i}] = message(comm.rank(), peer, i);
          works.push_back(comm.isend(sent[{peer, i}], peer, i % tags));
        }
        for (int tag = tags - 1; tag >= 0; --tag) {
          for (int i = tag; i < messages; i += tags) {
            received[{peer, i}].resize(message(peer, comm.rank(), i).size());
            works.push_back(comm.irecv(received[{peer, i}], peer, tag));
          }
        }
        comm.barrier();
      }
      for (const Work& work : works) work.wait();
      for (const auto& [key, values] : received) {
        EXPECT_TRUE(values == message(key.first, comm.rank(), key.second));
      }
    });
  }
}

// Neither rank may end up with all of the pair's bulk slots.
TEST(Messages, FlowOneWayAndBothWaysInAnySequence) {
  run_as_threads(2, [](Communicator& comm) {
    std::mt19937 random(1);
    const int me = comm.rank();
    for (int index = 0; index < 300; ++index) {
      const auto senders = 1 + random() % 3;
      const bool receives = (senders >> (1 - me) & 1) != 0;
      const std::vector<int> expected = message(1 - me, me, index);
      std::vector<int> received(expected.size());
      std::optional<Work> receiving;
      if (receives) receiving = comm.irecv(received, 1 - me);
      if ((senders >> me & 1) != 0) comm.send(message(me, 1 - me, index), 1 - me);
      if (!receiving) continue;
      receiving->wait();
      EXPECT_TRUE(received == expected);
    }
  });
}

TEST(Messages, FromAnySourceNameTheirSender) {
  run_as_threads(4, [](Communicator& comm) {
    std::vector<int> values(50'000, comm.rank());
    if (comm.rank() != 0) return comm.send(values, 0, 7);
    std::set<int> sources;
    for (int i = 0; i < 3; ++i) {
      const int source = comm.recv(values, any_source, 7);
      EXPECT_EQ(std::ranges::count(values, source), std::ssize(values));
      sources.insert(source);
    }
    EXPECT_EQ(sources, (std::set{1, 2, 3}));
    EXPECT_THAT(error_of(ErrorKind::peer_lost, [&] { comm.recv(values, any_source); }),
                HasSubstr("every other rank"));
  });
}

TEST(Messages, FinishWithoutBeingWaitedFor) {
  run_as_threads(2, [](Communicator& comm) {
    std::vector<int> values(500'000, comm.rank());
    const Work work = comm.rank() == 0 ? comm.irecv(values, 1) : comm.isend(values, 0);
    while (!work.done()) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(std::ranges::count(values, 1), std::ssize(values));
  });
}

TEST(Messages, ThreadsOfARankWaitSideBySide) {
  run_as_threads(2, [](Communicator& comm) {
    on_threads(3, [&](int tag) {
      for (int i = 0; i < 300; ++i) {
        std::array value{i * 3 + tag};
        if (i % 2 == comm.rank()) {
          comm.send(value, 1 - comm.rank(), tag);
        } else {
          value[0] = -1;
          comm.recv(value, 1 - comm.rank(), tag);
          ASSERT_EQ(value[0], i * 3 + tag);
        }
      }
    });
  });
}

TEST(Messages, OfAnotherSizeFailBothEnds) {
  run_as_threads(2, [](Communicator& comm) {
    std::vector<float> values(3 + comm.rank(), 1);
    const auto call = [&] { comm.rank() == 0 ? comm.send(values, 1) : (void)comm.recv(values, 0); };
    EXPECT_THAT(error_of(ErrorKind::mismatch, call),
                AllOf(HasSubstr("rank 0: send(float32[3], to rank 1, tag 0)"),
                      HasSubstr("rank 1: recv(float32[4], from rank 0, tag 0)")));
  });
}

TEST(Messages, TimeOutOnlyWhileAwaited) {
  run_as_threads(2, [](Communicator& comm) {
    std::array value{comm.rank()};
    if (comm.rank() == 1) {
      comm.barrier();
      comm.send(value, 0);
      error_of(ErrorKind::timeout, [&] { comm.recv(value, 0, 5); });
      return;
    }
    comm.set_timeout(100ms);
    const Work early = comm.irecv(value, 1);
    EXPECT_FALSE(early.wait_for(300ms));
    comm.set_timeout(30s);
    comm.barrier();
    early.wait();
    EXPECT_EQ(value[0], 1);
    comm.set_timeout(300ms);
    EXPECT_THAT(error_of(ErrorKind::timeout, [&] { comm.recv(value, 1); }),
                HasSubstr("rank 1: the last call it reached is call 1, barrier()"));
  });
}

TEST(Messages, ThatNobodyReceivesDoNotKeepRanksFromLeaving) {
  for (const int size : {1, 2, 3}) {
    run_as_threads(size, [&](Communicator& comm) {
      const std::array value{comm.rank()};
      const Work send = comm.isend(value, (comm.rank() + 1) % size);
      comm.barrier();
      comm.close();
      EXPECT_THAT(error_of(ErrorKind::peer_lost, [&] { send.wait(); }), HasSubstr("left group"));
    });
  }
}

TEST(Messages, ARankThatLeftSpoilsOnlyItsOwn) {
  run_as_threads(3, [](Communicator& comm) {
    if (comm.rank() == 2) return;
    std::array value{comm.rank()};
    EXPECT_THAT(error_of(ErrorKind::peer_lost, [&] { comm.send(value, 2); }), HasSubstr("rank 2"));
    comm.rank() == 0 ? comm.send(value, 1) : (void)comm.recv(value, 0);
    EXPECT_EQ(value[0], 0);
    error_of(ErrorKind::invalid_argument, [&] { comm.send(value, 3); });
  });
}

}  // namespace
}  // namespace shoal::testing
