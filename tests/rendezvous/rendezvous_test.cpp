#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::HasSubstr;

class Rendezvous : public ::testing::Test {
 protected:
  Communicator join(int rank, int size, std::chrono::milliseconds timeout = 30s) {
    FileStore store(folder_.path());
    return {store, rank, size, timing_out_after(timeout)};
  }

  ScratchFolder folder_;
};

TEST_F(Rendezvous, AStoreServesOneGroupAfterAnother) {
  on_threads(3, [&](int rank) {
    for (int round = 0; round < 10; ++round) {
      std::array value{rank + round};
      join(rank, 3).all_reduce(value);
      EXPECT_EQ(value[0], 3 + 3 * round);
    }
  });
}

TEST_F(Rendezvous, NamesTheRanksThatNeverCame) {
  on_threads(2, [&](int rank) {
    EXPECT_THAT(error_of(ErrorKind::timeout, [&] { join(rank, 4, 1s); }),
                HasSubstr("rank 2, rank 3 did not join"));
  });
  EXPECT_THAT(error_of(ErrorKind::timeout, [&] { join(1, 2, 50ms); }),
              HasSubstr("rank 0 did not join"));
}

TEST_F(Rendezvous, RefusesRanksThatDisagreeOnTheSize) {
  on_threads(2, [&](int rank) {
    EXPECT_THAT(error_of(ErrorKind::mismatch, [&] { join(rank, 2 + rank); }),
                HasSubstr("rank 1 expects 3 ranks"));
  });
}

TEST_F(Rendezvous, RefusesARankClaimedTwice) {
  on_threads(3, [&](int index) {
    EXPECT_THAT(error_of(ErrorKind::mismatch, [&] { join(std::min(index, 1), 3); }),
                HasSubstr("two processes claim to be rank 1"));
  });
}

TEST_F(Rendezvous, RefusesImpossibleRanks) {
  EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { join(2, 2); }), HasSubstr("no rank 2"));
  EXPECT_THAT(error_of(ErrorKind::invalid_argument, [&] { join(0, 0); }), HasSubstr("not 0"));
}

TEST_F(Rendezvous, AFollowerWithTheWrongSecretGetsNothing) {
  struct Forger : Store {
    explicit Forger(Store& real) : real(real) {}
    void set(const std::string& key, const std::string& value) override { real.set(key, value); }
    std::optional<std::string> find(const std::string& key) override {
      auto text = real.find(key);
      if (text) {
        char& digit = (*text)[text->find(' ', text->find(' ') + 1) + 2];
        digit = digit == '1' ? '2' : '1';
      }
      return text;
    }
    Store& real;
  };
  on_threads(2, [&](int rank) {
    if (rank == 1) {
      FileStore store(folder_.path());
      Forger forger(store);
      error_of(ErrorKind::peer_lost, [&] { Communicator(forger, 1, 2); });
    }
    join(rank, 2).barrier();
  });
}

}  // namespace
}  // namespace shoal::testing
