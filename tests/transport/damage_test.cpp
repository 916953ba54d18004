// What the fuzzers and the soak have found: damaged values and messages, and silent peers.

#include <array>
#include <future>

#include "collectives/p2p/mailbox.h"
#include "ranks.h"
#include "rendezvous/group/store_bootstrap.h"
#include "rendezvous/store/timed_store.h"
#include "shoal/bootstrap.h"
#include "transport/links.h"
#include "transport/shm/ring_pipe.h"

namespace shoal::testing {
namespace {

using ::testing::HasSubstr;

shm::Node node_of_rank_0(const std::vector<int>& labels) {
  RankMap rank_map("test", 0, labels);
  const int size = rank_map.count_on(0);
  const auto mine = std::make_shared<shm::Peer>(Descriptor());
  return {{shm::Segment(shm::Segment::make_file(size), size), std::vector(size, mine)},
          std::move(rank_map)};
}

TEST(Damage, ACardInTheDiscoveryIsRefused) {
  for (const std::string& card : {pack({"socket"}), pack({"socket", "x", "", "1", "", ""}),
                                  pack({"socket", "0", "", "12", "", ""})}) {
    const auto all_gather = [&](const std::string& mine) {
      const auto field = unpack(mine);
      return std::vector{pack({field[0], field[1], card}), mine};
    };
    EXPECT_THAT(error_of(ErrorKind::system, [&] { form_group(all_gather, 1, 2); }),
                HasSubstr("damaged"));
  }
}

TEST(Damage, AnErrorInTheStoreIsRefused) {
  const ScratchFolder folder;
  FileStore store(folder.path());
  const shm::Rendezvous rendezvous{1, 2, "test", 1s, false, 0, {}, {}};
  for (const std::string& value : {std::string(), pack({"x", "why"}), pack({"99", "why"})}) {
    store.set("discovery-error", value);
    StoreBootstrap bootstrap(rendezvous, store, "discovery");
    EXPECT_THAT(error_of(ErrorKind::system, [&] { bootstrap.check_for_errors(); }),
                HasSubstr("damaged"));
  }
}

TEST(Damage, AMessageFailsTheGroup) {
  // The kind and type, the id, the count and the payload's length: an unknown type, more payload
  // than elements, and data that nobody has accepted.
  using Header = std::array<std::uint64_t, 4>;
  for (const Header& header : {Header{0xff00, 0, 1, 0}, {0x0100, 0, 1, 2}, {0x0103, 0, 1, 1}}) {
    shm::Node node = node_of_rank_0({0, 0});
    ThreadPool pool;
    shm::RingPipe(node.segment(), 1, 0).write(std::as_bytes(std::span(header)), {});
    Meter meter(0, 2, false);
    Mailbox(node, nullptr, pool, meter).progress();
    ASSERT_TRUE(node.has_failed());
    EXPECT_THAT(node.failure().what(), HasSubstr("damaged message from rank 1"));
  }
}

TEST(Damage, AMessageThatNamesNoRankIsIgnored) {
  shm::Node node = node_of_rank_0({0, 1});
  ucx::Worker worker({false, "lo"});
  ucx::Keepalive keepalive("");
  Links links(node, worker, keepalive, std::vector(2, Contact{worker.address(), "", ""}),
              [](int) { return LastCall(); });
  links.open(1);
  for (const std::uint64_t dead_rank : {7, 1}) {
    constexpr std::uint64_t failure_from_rank_1 = 4UL << 32 | 1;
    const std::array<std::uint64_t, 4> message{links.token(), 0, failure_from_rank_1,
                                               dead_rank << 32};
    const auto bytes = std::as_bytes(std::span(message));
    worker.post(1, {bytes.begin(), bytes.end()});
  }
  for (; !node.has_failed(); links.read()) worker.progress();
  EXPECT_EQ(node.failure().dead_rank(), 1);
}

TEST(StallQuery, NamesASilentPeerBesideARankThatIsBehind) {
  shm::Node node = node_of_rank_0({0, 1});
  ucx::Worker worker({false, "lo"});
  const ucx::Worker silent({false, "lo"});
  ucx::Keepalive keepalive("");
  Links links(node, worker, keepalive, std::vector(2, Contact{silent.address(), "", ""}),
              [](int) { return LastCall{1, "it is behind"}; });
  links.open(1);
  std::this_thread::sleep_for(1100ms);
  node.send_heartbeat();
  links.query_stall(2, "timed out");
  ASSERT_TRUE(node.has_failed());
  EXPECT_THAT(node.failure().what(),
              HasSubstr("rank 0: it is behind\n  rank 1: it does not answer"));
}

struct SilentStore final : Store {
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::string> find(const std::string& key) override {
    if (key == "unanswered") end.wait();
    return key;
  }

  std::shared_future<void> end;
};

TEST(TimedStore, EndsAWaitAtTheTimeoutOrAnInterrupt) {
  std::promise<void> end;
  const auto silent = std::make_shared<SilentStore>();
  silent->end = end.get_future();
  EXPECT_EQ(TimedStore(silent, 60s, {}).find("key"), "key");

  TimedStore timed(silent, 1ms, {});
  for (const char* key : {"unanswered", "key"}) {
    EXPECT_THAT(error_of(ErrorKind::timeout, [&] { timed.find(key); }), HasSubstr("not answer"));
  }
  TimedStore interrupted(silent, 60s, [] { throw std::logic_error("Ctrl-C"); });
  EXPECT_THROW(interrupted.find("unanswered"), std::logic_error);
  end.set_value();
}

}  // namespace
}  // namespace shoal::testing
