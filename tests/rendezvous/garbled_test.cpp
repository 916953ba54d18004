// What the fuzzers have found in the words of launchers and stores.

#include <sys/socket.h>

#include "ranks.h"
#include "rendezvous/launch/slurm.h"
#include "rendezvous/store/socket.h"
#include "rendezvous/store/store_client.h"

namespace shoal::launch {
namespace {

using testing::error_of;
using ::testing::HasSubstr;

TEST(Garbled, ANodeWithoutTasksIsNoAnswer) {
  EXPECT_EQ(tasks_on_node("0", 0), std::nullopt);
  EXPECT_EQ(tasks_on_node("2,-4(x2)", 1), std::nullopt);
}

TEST(Garbled, AnAnnouncementWithNoAddressIsRefusedAtOnce) {
  EXPECT_EQ(parse_announcement("secret,80,10.0.0.7").ports[0], 80);
  for (const char* text : {"", "secret,80", "secret,x,10.0.0.7", "secret,65536,10.0.0.7"}) {
    EXPECT_THAT(error_of(ErrorKind::system, [&] { parse_announcement(text); }),
                HasSubstr("not an address"));
  }
}

TEST(Garbled, AnotherProgramsAnswerIsNoAdmission) {
  const Descriptor listener = listen_on(0, true);
  const Deadline ample(Milliseconds(30'000), {});
  std::optional<Connection> client;
  const std::jthread server([&] {
    ASSERT_TRUE(ample.await(listener.get(), POLLIN));
    client.emplace(Descriptor(accept(listener.get(), nullptr, nullptr))).send("welcome", ample);
  });
  const StoreAddresses where{{loopback}, {port_of(listener.get())}, "job"};
  error_of(ErrorKind::timeout, [&] { join_store({}, where, {Milliseconds(0), {}}); });
}

}  // namespace
}  // namespace shoal::launch
