#include "transport/ucx/keepalive.h"

#include <csignal>

#include "base/clock.h"
#include "ranks.h"

namespace shoal::testing {
namespace {

TEST(Keepalive, TripsWhenItsPeerIsKilledAndNotBefore) {
  const auto statuses = run_as_processes(2, [](Communicator& comm) {
    ucx::Keepalive keepalive("lo");
    std::array<std::array<char, 1024>, 2> addresses{};
    keepalive.address().copy(addresses.at(comm.rank()).data(), 1024);
    for (const int rank : {0, 1}) comm.broadcast(addresses.at(rank), rank);
    const int peer = 1 - comm.rank();
    keepalive.tie(comm.rank(), peer, {addresses.at(peer).data(), 1024});
    for (int turn = 0; turn < 100; ++turn) {
      EXPECT_TRUE(keepalive.check().empty());
      comm.barrier();
      std::this_thread::sleep_for(2ms);
    }
    if (comm.rank() == 1) raise(SIGKILL);

    std::vector<ucx::Worker::Loss> losses;
    for (const auto end = deadline_after(10s); losses.empty() && Clock::now() < end;) {
      losses = keepalive.check();
    }
    ASSERT_EQ(losses.size(), 1);
    EXPECT_EQ(losses[0].peer, 1);
  });
  EXPECT_THAT(statuses, ::testing::ElementsAre(0, SIGKILL));
}

}  // namespace
}  // namespace shoal::testing
