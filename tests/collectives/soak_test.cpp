// One job of the soak: mixed calls over changing sub-groups, with every bit checked and no growth.
// tests/soak/soak.py sets SOAK_SEED, SOAK_TRIAL and SOAK_CALLS.

#include <malloc.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <atomic>
#include <bit>
#include <deque>
#include <format>
#include <fstream>
#include <map>
#include <print>

#include "base/join.h"
#include "base/numbers.h"
#include "base/settings.h"
#include "collectives/random_call.h"
#include "host/system_files.h"
#include "transport/shm/heap.h"

namespace shoal::testing {
namespace {

struct Gauge {
  const char* name;
  std::size_t slack;  // For pools, which grow when a burst is larger than any before.
  std::size_t (*read)();
};

std::size_t status_field(const char* name) {
  return std::stoul(host::field_of("/proc/self/status", name).value());
}

constexpr std::array<Gauge, 6> gauges{{
    {"descriptors", 0, [] { return host::names_in("/proc/self/fd").size(); }},
    {"threads", 1, [] { return status_field("Threads"); }},
    {"mappings", 6,
     []() -> std::size_t {
       std::ifstream maps("/proc/self/maps");
       return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
     }},
    {"allocated bytes", 8 * kib, [] { return mallinfo2().uordblks + mallinfo2().hblkhd; }},
    {"resident bytes", 4 * mib,
     [] {
       malloc_trim(0);
       return status_field("RssAnon") * kib;
     }},
    {"shared bytes", 0,
     []() -> std::size_t {
       struct stat file{};
       fstat(shm::Heap::mine().descriptor(), &file);
       return file.st_blocks * 512;
     }},
}};

// One rank's part of the job. All ranks draw the same numbers.
class SoakRank {
 public:
  SoakRank(Communicator& world, std::uint64_t seed, std::atomic<std::uint64_t>* barriers)
      : world_(world), random_(seed), barriers_(barriers) {
    teams_[0] = team_of(world.split(0));
  }

  // A sample of the gauges is taken with no sub-group, and so in the same state each time.
  void run(std::uint64_t calls) {
    constexpr int eras = 12;
    for (std::vector<std::size_t>& series : samples_) series.reserve(eras);
    for (int era = 1; era <= eras; ++era) {
      while (calls_of_all() < calls * era / eras) {
        regroup(1 + random_() % (teams_.size() - 1));
        for (auto steps = random_() % std::min<std::uint64_t>(calls / eras, 400); steps > 0;
             --steps) {
          step();
        }
        finish_all_but(0);
        if (::testing::Test::HasFailure()) return;
      }
      for (std::size_t slot = 1; slot < teams_.size(); ++slot) teams_[slot].reset();
      sample();
    }
    check_growth();
  }

  std::uint64_t calls_of_all() {
    std::array total{calls_};
    world_.all_reduce(total);
    return total[0];
  }

 private:
  struct Team {
    Communicator comm;
    std::vector<int> members;  // By their ranks in the world.
  };

  std::optional<Team> team_of(std::optional<Communicator> comm) {
    if (!comm) return std::nullopt;
    std::vector<int> members(comm->size());
    comm->all_gather(std::array{world_.rank()}, members);
    return Team{std::move(*comm), std::move(members)};
  }

  // Splits the world or a sub-group, in a new order, and may leave ranks out.
  void regroup(std::size_t slot) {
    const std::size_t from = random_() % 4 == 0 ? random_() % teams_.size() : 0;
    const std::uint64_t colors = 1 + random_() % 2;
    const std::uint64_t mine = scramble(random_() + world_.rank());
    const int color = mine % 8 == 0 ? -1 : static_cast<int>(mine / 8 % colors);
    const auto key = static_cast<int>(mine >> 56);
    teams_[slot] = teams_[from] ? team_of(teams_[from]->comm.split(color, key)) : std::nullopt;
  }

  void step() {
    ++steps_;
    std::optional<Team>& team = teams_[random_() % teams_.size()];
    const std::uint64_t kind = random_() % 24;
    // Each size is four times the one before, and half as likely.
    const std::size_t bytes = 64UL << 2 * std::countr_zero(random_() | 1U << 7);
    const std::size_t most_unfinished = random_() % 6;
    const std::uint64_t seed = random_();
    if (!team) return;
    if (kind == 0) return pass_message(team->comm, seed + team->members[0], bytes);
    if (team->comm.rank() == 0 && team->comm.size() > 1) ++calls_;
    if (kind == 1) return check_barrier(*team);
    unfinished_.emplace_back(team->comm, seed + team->members[0], bytes).start();
    finish_all_but(most_unfinished);
  }

  void finish_all_but(std::size_t count) {
    for (; unfinished_.size() > count; unfinished_.pop_front()) unfinished_.front().finish();
  }

  void check_barrier(Team& team) {
    barriers_[world_.rank()] = steps_;
    team.comm.barrier();
    for (const int member : team.members) EXPECT_GE(barriers_[member], steps_);
  }

  static void pass_message(Communicator& comm, std::uint64_t seed, std::size_t most) {
    const auto message_of = [&](int rank) {
      std::mt19937_64 random(seed * comm.size() + rank);
      return random_elements(DataType::byte, random() % most, random);
    };
    const auto hop = static_cast<int>(seed % comm.size());
    const int source = (comm.rank() + comm.size() - hop) % comm.size();
    const Bytes sent = message_of(comm.rank());
    const Bytes expected = message_of(source);
    Bytes received(expected.size());
    const Work sending = comm.isend(sent, (comm.rank() + hop) % comm.size(), hop);
    comm.recv(received, source, hop);
    sending.wait();
    EXPECT_TRUE(received == expected) << "wrong message, with seed " << seed;
  }

  void sample() {
    // This untouched buffer pushes out those that the heap has kept for reuse.
    std::ignore = SharedBuffer(256 * mib);
    for (std::size_t i = 0; i < gauges.size(); ++i) samples_[i].push_back(gauges[i].read());
  }

  // A leak raises every sample. A pool or a late connection raises one, and the rest stay level.
  void check_growth() const {
    for (std::size_t i = 0; i < gauges.size(); ++i) {
      const std::vector<std::size_t>& series = samples_[i];
      const std::size_t third = series.size() / 3;
      const auto grows = [&](std::size_t from) {
        return series[from + third - 1] > series[from - 1] + gauges[i].slack;
      };
      EXPECT_FALSE(grows(third) && grows(2 * third)) << std::format(
          "rank {} has ever more {}: {}", world_.rank(), gauges[i].name, join(series, " "));
      if (world_.rank() == 0) std::print("{}: {}\n", gauges[i].name, join(series, " "));
    }
  }

  Communicator& world_;
  std::mt19937_64 random_;
  std::atomic<std::uint64_t>* barriers_;      // The step of each rank's latest, in shared memory.
  std::deque<RandomCall> unfinished_;         // Outlives the groups, whose threads use its buffers.
  std::array<std::optional<Team>, 4> teams_;  // The first has all ranks, and lasts.
  std::uint64_t steps_ = 0;
  std::uint64_t calls_ = 0;  // Of the groups of several ranks in which this is rank 0.
  std::array<std::vector<std::size_t>, gauges.size()> samples_;
};

TEST(Soak, MixedCallsOverChangingGroups) {
  if (!environment_value("SOAK_CALLS")) GTEST_SKIP() << "tests/soak/soak.py runs it";
  const auto number = [](const char* name) {
    return std::stoull(environment_value(name).value_or("0"));
  };
  const std::uint64_t trial = number("SOAK_TRIAL");
  const std::uint64_t seed = scramble(scramble(number("SOAK_SEED")) + trial);
  const std::uint64_t calls = number("SOAK_CALLS");

  // Each rank's node.
  constexpr std::array layouts{"0,0,0,0", "0,1,0,1", "0,0,0", "0,0",     "0,0,0,0,0",
                               "0,1,1,2", "0,0,0",   "0,1",   "0,0,0,0", "0,0,0,0,0,0,0"};
  const char* layout = layouts.at(trial % layouts.size());
  const Setting split("SHOAL_SPLIT", layout);
  const auto size = static_cast<int>(setting<std::vector<int>>("SHOAL_SPLIT").size());
  auto* barriers = static_cast<std::atomic<std::uint64_t>*>(
      mmap(nullptr, kib, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));

  const auto statuses = run_as_processes(size, [&](Communicator& world) {
    SoakRank rank(world, seed, barriers);
    rank.run(calls);
    if (::testing::Test::HasFailure()) return;
    const std::uint64_t made = rank.calls_of_all();
    if (world.rank() == 0) std::print("{} calls on nodes {}\n", made, layout);
  });
  EXPECT_THAT(statuses, ::testing::Each(0));
  munmap(barriers, kib);
}

}  // namespace
}  // namespace shoal::testing
