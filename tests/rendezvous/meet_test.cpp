#include <future>

#include "ranks.h"
#include "rendezvous/store/socket.h"
#include "rendezvous/store/store_server.h"
#include "shoal/launch.h"

namespace shoal::launch {
namespace {

using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

class Meeting : public ::testing::Test {
 public:
  [[nodiscard]] Launch rank_of(int rank, int size) const {
    Launch launch = job;
    launch.rank = rank;
    launch.size = size;
    return launch;
  }

  auto start(int rank, int size, Milliseconds timeout = 30s) {
    return std::async(std::launch::async,
                      [launch = rank_of(rank, size), timeout] { return launch.meet(timeout); });
  }

  Launch job = [] {
    Launch launch;
    launch.host = loopback;
    launch.port = port_of(listen_on(0, true).get());
    return launch;
  }();
};

TEST_F(Meeting, RanksFormGroupsAgainAndAgainOnOnePort) {
  std::vector<std::jthread> ranks;
  for (int rank = 3; rank >= 0; --rank) {
    ranks.emplace_back([this, rank] {
      for (int round = 0; round < 5; ++round) {
        Communicator comm(*rank_of(rank, 4).meet(30s), rank, 4);
        std::vector<int> ranks_seen(4);
        comm.all_gather(std::array{rank}, ranks_seen);
        EXPECT_EQ(ranks_seen, std::vector({0, 1, 2, 3}));
      }
    });
  }
}

TEST_F(Meeting, ValuesOfAnySizeAndContentComeBack) {
  auto owner = start(0, 2);
  auto client = start(1, 2).get();
  const auto server = owner.get();
  EXPECT_EQ(client->find("key"), std::nullopt);
  for (const std::size_t size : {0, 1, 16384, 9'000'001}) {
    std::string value(size, '\0');
    for (std::size_t at = 0; at < size; at += 7) value[at] = static_cast<char>(at);
    client->set("key", value);
    EXPECT_TRUE(client->find("key") == value && server->find("key") == value) << size;
  }
  client.reset();
  while (!server->find(left_key)) std::this_thread::yield();
  EXPECT_EQ(server->find(left_key), "1");
}

TEST_F(Meeting, AllWhoCameLearnWhoDidNot) {
  auto owner = start(0, 4, 1s);
  auto guest = start(2, 4);
  const auto names_them = ThrowsMessage<Error>(HasSubstr("in vain for ranks 1, 3 to connect to"));
  EXPECT_THAT([&] { owner.get(); }, names_them);
  EXPECT_THAT([&] { guest.get(); }, names_them);
}

TEST_F(Meeting, GivingUpNamesTheHostAndTheStage) {
  EXPECT_THAT([&] { start(1, 2, 50ms).get(); },
              ThrowsMessage<Error>(AllOf(HasSubstr("rank 1"), HasSubstr(std::to_string(job.port)),
                                         HasSubstr("connecting to 127.0.0.1 failed"))));
  const Descriptor silent = listen_on(job.port, true);
  EXPECT_THAT([&] { start(1, 2, 50ms).get(); }, ThrowsMessage<Error>(HasSubstr("does not answer")));
}

TEST_F(Meeting, RanksThatDisagreeAreRefusedAndTheRightOnesStillMeet) {
  auto owner = start(0, 3);
  EXPECT_THAT([&] { start(1, 2).get(); },
              ThrowsMessage<Error>(HasSubstr("expects a job of 2 ranks, and rank 0 one of 3")));
  std::array twins{start(1, 3), start(1, 3)};
  std::size_t refused = 0;
  while (twins[refused].wait_for(1ms) != std::future_status::ready) refused = 1 - refused;
  EXPECT_THAT([&] { twins[refused].get(); },
              ThrowsMessage<Error>(HasSubstr("two processes claim to be rank 1")));
  EXPECT_TRUE(start(2, 3).get());
  EXPECT_TRUE(twins[1 - refused].get());
}

TEST_F(Meeting, ARankThatLeftEarlyCanComeBack) {
  auto owner = start(0, 3);
  const auto leave_at = deadline_after(200ms);
  const auto leave = [&] {
    if (Clock::now() > leave_at) throw std::logic_error("interrupted");
  };
  EXPECT_THROW((void)rank_of(1, 3).meet(30s, leave), std::logic_error);
  auto other = start(2, 3);
  EXPECT_EQ(owner.wait_for(100ms), std::future_status::timeout);
  EXPECT_TRUE(start(1, 3).get());
  EXPECT_TRUE(other.get());
}

TEST_F(Meeting, OtherJobsAndStrayBytesAreIgnored) {
  job.job = "one";
  auto owner = start(0, 2);
  job.job = "another";
  EXPECT_THAT([&] { start(1, 2, 200ms).get(); }, ThrowsMessage<Error>(HasSubstr("hung up")));
  const Deadline deadline(10s, {});
  const Connection stray = Connection::open(loopback, job.port, deadline);
  stray.send("GET /healthz HTTP/1.1\r\n\r\n", deadline);
  job.job = "one";
  EXPECT_TRUE(start(1, 2).get());
}

TEST_F(Meeting, ADerivedPortThatIsTakenIsPassedOver) {
  job.route = Launch::Route::derived;
  job.job = std::to_string(job.port);
  auto first = start(0, 2, 1ms);
  std::string complaint;
  try {
    first.get();
  } catch (const Error& error) {
    complaint = error.what();
  }
  const Descriptor taken = listen_on(std::stoi(complaint.substr(complaint.rfind(' '))), true);
  auto owner = start(0, 2);
  EXPECT_TRUE(start(1, 2).get());
}

}  // namespace
}  // namespace shoal::launch
