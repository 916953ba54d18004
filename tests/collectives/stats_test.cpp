// Bytes are exact. Of times, only which is larger is asserted, beside a rank that really sleeps.

#include <atomic>

#include "ranks.h"

namespace shoal::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;

// Holds a rank back until all the others are on their way into a call, and then some more.
class Dawdle {
 public:
  static constexpr auto delay = 80ms;

  void before_call(const Communicator& comm, int late, int call) {
    ++arrivals_;
    if (comm.rank() != late) return;
    while (arrivals_ < (call + 1) * comm.size()) std::this_thread::sleep_for(1ms);
    std::this_thread::sleep_for(delay);
  }

 private:
  std::atomic<int> arrivals_ = 0;
};

std::vector<std::uint64_t> column_of(const Stats& stats, std::uint64_t PeerStats::* column) {
  std::vector<std::uint64_t> values;
  for (const PeerStats& peer : stats.peers) values.push_back(peer.*column);
  return values;
}

int longest_awaited(const Stats& stats) {
  return static_cast<int>(std::ranges::max_element(stats.peers, {}, &PeerStats::waiting) -
                          stats.peers.begin());
}

TEST(Stats, CountTheBytesOfEachCallByPeer) {
  run_as_threads(3, [](Communicator& comm) {
    const int me = comm.rank();
    // `elements(from, to)` is what the call has from one rank for another.
    const auto expect = [&](const std::function<void()>& call, const auto& elements) {
      comm.reset_stats();
      call();
      const Stats stats = comm.stats();
      EXPECT_EQ(stats.calls, 1);
      for (int peer = 0; peer < 3; ++peer) {
        EXPECT_EQ(stats.peers[peer].bytes_sent, peer == me ? 0 : 4 * elements(me, peer));
        EXPECT_EQ(stats.peers[peer].bytes_received, peer == me ? 0 : 4 * elements(peer, me));
      }
    };
    for (const int count : {0, 5, 40'000}) {
      std::vector<float> part(count);
      std::vector<float> whole(3L * count);
      const auto all = [&](int, int) { return count; };
      const auto from_root = [&](int from, int) { return from == 1 ? count : 0; };
      const auto to_root = [&](int, int to) { return to == 1 ? count : 0; };
      expect([&] { comm.barrier(); }, [](int, int) { return 0; });
      expect([&] { comm.all_reduce(part); }, all);
      expect([&] { comm.submit([&](Communicator& own) { own.all_reduce(part); }).wait(); }, all);
      expect([&] { comm.reduce_scatter(whole, part); }, all);
      expect([&] { comm.all_gather(part, whole); }, all);
      expect([&] { comm.broadcast(part, 1); }, from_root);
      expect([&] { comm.scatter(whole, part, 1); }, from_root);
      expect([&] { comm.reduce(part, part, 1); }, to_root);
      expect([&] { comm.gather(part, whole, 1); }, to_root);
    }

    const auto uneven = [](int from, int to) { return 3 * from + to; };
    std::vector<float> memory(60);
    std::vector<Input> inputs;
    std::vector<Output> outputs;
    for (int peer = 0; peer < 3; ++peer) {
      inputs.push_back(Input(memory).slice(0, uneven(me, peer)));
      outputs.push_back(Output(memory).slice(10L * (peer + 1), uneven(peer, me)));
    }
    expect([&] { comm.all_to_all(inputs, outputs); }, uneven);
  });
}

// In each layout, the ranks are a leader or not, alone or not, and first, last or in between. Two
// ranks may have a CPU each, and then wait in another way.
TEST(StatsOfAnyCluster, TheLateRankIsNamedWhereverItIs) {
  for (const auto& [size, nodes] : {std::pair(2, "1"), {5, "1"}, {5, "0,1,0,2,1"}, {5, "5"}}) {
    const char* layout = nodes;
    const Setting split("SHOAL_SPLIT", layout);
    Dawdle dawdle;
    run_as_threads(size, [&](Communicator& comm) {
      std::vector<float> values(100'000);
      comm.all_reduce(values);
      for (int late = 0; late < comm.size(); ++late) {
        SCOPED_TRACE(::testing::Message() << "layout " << layout << ", late rank " << late);
        comm.reset_stats();
        dawdle.before_call(comm, late, 2 * late);
        comm.broadcast(std::span(values).first(1), 0);
        dawdle.before_call(comm, late, 2 * late + 1);
        comm.submit([&](Communicator& own) { own.all_reduce(values); }).wait();

        const Stats mine = comm.stats();
        EXPECT_LE(mine.waiting(), mine.time);
        EXPECT_LE(mine.time, mine.period);
        if (comm.rank() != late) {
          EXPECT_EQ(longest_awaited(mine), late) << mine.table();
          EXPECT_GT(mine.peers[late].waiting, Dawdle::delay / 2);
        }
        const Stats all = comm.group_stats();
        EXPECT_EQ(all.straggler(), late) << all.table();
        EXPECT_EQ(all.calls, 2 * comm.size());
      }
    });
  }
}

TEST(Stats, MessagesAreChargedToTheRankThatHeldThemUp) {
  Dawdle dawdle;
  run_as_threads(3, [&](Communicator& comm) {
    std::vector<float> large(300'000);
    std::array<float, 3> small{};
    // Rank 0 waits to receive from anyone, in short goes, and rank 1 waits to send.
    dawdle.before_call(comm, 2, 0);
    if (comm.rank() == 0) {
      const Work work = comm.irecv(small, any_source);
      while (!work.wait_for(5ms)) {
      }
    } else if (comm.rank() == 1) {
      comm.send(large, 2);
    } else {
      comm.send(small, 0);
      comm.recv(large, 1);
    }
    if (comm.rank() != 2) {
      EXPECT_EQ(comm.stats().straggler(), 2) << comm.stats().table();
      EXPECT_EQ(comm.stats().peers[1 - comm.rank()].time, 0ns);
    }
    const Stats all = comm.group_stats();
    EXPECT_EQ(all.messages, 4);
    EXPECT_THAT(column_of(all, &PeerStats::bytes_sent), ElementsAre(12, 0, 1'200'000));
    EXPECT_THAT(column_of(all, &PeerStats::bytes_received), ElementsAre(0, 1'200'000, 12));
  });
}

TEST(Stats, PartsCountInTheirWholeAndOtherSplitsDoNot) {
  run_as_threads(4, [](Communicator& comm) {
    const int partner = (comm.rank() + 2) % 4;
    std::array<std::uint8_t, 10> data{};
    std::optional apart = comm.split(0);
    std::optional part = comm.split_part(comm.rank() % 2);
    std::optional inner = part->split_part(0);
    comm.reset_stats();
    const auto expect_sent = [&](std::uint64_t bytes) {
      std::vector<std::uint64_t> expected(4);
      expected[partner] = bytes;
      EXPECT_EQ(column_of(comm.stats(), &PeerStats::bytes_sent), expected);
    };
    apart->all_reduce(data);
    expect_sent(0);
    part->all_reduce(data);
    part->reset_stats();
    expect_sent(10);
    part.reset();
    inner->all_reduce(data);
    expect_sent(20);
    inner.reset();
    expect_sent(20);

    const std::uint64_t calls = comm.stats().calls - comm.calls();
    const Communicator next = comm.split_part(0);
    EXPECT_EQ(comm.stats().calls - comm.calls(), calls);
    comm.reset_stats();
    expect_sent(0);
  });
}

TEST(Stats, AnotherThreadMayReadAndResetDuringCalls) {
  run_as_threads(2, [](Communicator& comm) {
    constexpr int calls = 200;
    {
      const std::jthread watcher([&](const std::stop_token& stop) {
        for (; !stop.stop_requested(); std::this_thread::sleep_for(100us)) {
          EXPECT_LE(comm.stats().calls, calls);
          comm.reset_stats();
        }
      });
      for (int call = 0; call < calls; ++call) comm.barrier();
    }
    comm.reset_stats();
    for (int call = 0; call < calls; ++call) comm.barrier();
    comm.close();
    const Stats stats = comm.stats();
    EXPECT_EQ(stats.calls, calls);
    EXPECT_GT(stats.time, stats.waiting());
  });
}

Stats with_waits(const std::vector<int>& milliseconds, std::optional<int> rank = std::nullopt) {
  Stats stats;
  stats.group = "default";
  stats.rank = rank;
  stats.period = 10s;
  for (const int wait : milliseconds) stats.peers.push_back({1536, 7, 2500ms, wait * 1ms});
  return stats;
}

TEST(Stats, AStragglerMustStandOut) {
  EXPECT_EQ(with_waits({0}).straggler(), std::nullopt);
  EXPECT_EQ(with_waits({0}, 0).straggler(), std::nullopt);
  EXPECT_EQ(with_waits({0, 99}).straggler(), std::nullopt);
  EXPECT_EQ(with_waits({0, 100}).straggler(), 1);
  EXPECT_EQ(with_waits({900, 1000}).straggler(), std::nullopt);
  EXPECT_EQ(with_waits({600, 1000, 700, 800}).straggler(), std::nullopt);
  EXPECT_EQ(with_waits({900, 1000, 10}).straggler(), 1);
  EXPECT_EQ(with_waits({0, 900, 1000}, 0).straggler(), std::nullopt);
}

TEST(Stats, TheTableIsShortAndStartsWithTheStraggler) {
  std::vector<int> waits(1000, 1);
  waits[617] = 2997;
  const std::string table = with_waits(waits).table();
  EXPECT_EQ(std::ranges::count(table, '\n'), 10);
  EXPECT_THAT(table,
              AllOf(HasSubstr("waited for\n   617      1.5 KiB            7 B       2.50 s  "),
                    HasSubstr("and 993 more"),
                    EndsWith("is rank 617: the others waited 3.00 s for it, 75% of all waiting.")));
  EXPECT_THAT(with_waits({0, 0}).table(), EndsWith("No rank stands out."));
}

}  // namespace
}  // namespace shoal::testing
