#include "transport/ucx/tripwire.h"

#include <csignal>

#include "base/clock.h"
#include "ranks.h"

namespace shoal::testing {
namespace {

TEST(Tripwire, TripsWhenItsPeerIsKilledAndNotBefore) {
  const auto statuses = run_as_processes(2, [](Communicator& comm) {
    ucx::Tripwire tripwire("lo");
    std::array<std::array<char, 1024>, 2> addresses{};
    tripwire.address().copy(addresses.at(comm.rank()).data(), 1024);
    for (const int rank : {0, 1}) comm.broadcast(addresses.at(rank), rank);
    const int peer = 1 - comm.rank();
    tripwire.tie(comm.rank(), peer, {addresses.at(peer).data(), 1024});
    for (int turn = 0; turn < 100; ++turn) {
      EXPECT_TRUE(tripwire.check().empty());
      comm.barrier();
      std::this_thread::sleep_for(2ms);
    }
    if (comm.rank() == 1) raise(SIGKILL);

    std::vector<ucx::Worker::Loss> losses;
    for (const auto end = deadline_after(10s); losses.empty() && Clock::now() < end;) {
      losses = tripwire.check();
    }
    ASSERT_EQ(losses.size(), 1);
    EXPECT_EQ(losses[0].peer, 1);
  });
  EXPECT_THAT(statuses, ::testing::ElementsAre(0, SIGKILL));
}

}  // namespace
}  // namespace shoal::testing
