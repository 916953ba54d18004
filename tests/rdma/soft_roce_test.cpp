// Needs the guest of guest.sh, and SHOAL_SPLIT=2.

#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

#include <csignal>
#include <fstream>
#include <print>

#include "base/clock.h"
#include "base/numbers.h"
#include "host/doctor/machine.h"
#include "kernels/simd/targets.h"
#include "ranks.h"
#include "transport/ucx/library.h"
#include "transport/ucx/worker.h"

namespace shoal::testing {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;

std::size_t packets_sent() {
  return std::stoul(host::first_line("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"));
}

void expect_right_sum(Communicator& comm, std::size_t bytes) {
  std::vector<int> data(bytes / sizeof(int), comm.rank());
  comm.all_reduce(data);
  EXPECT_EQ(std::ranges::count(data, comm.size() * (comm.size() - 1) / 2), std::ssize(data));
}

// For what a process cannot undo.
void in_child(const std::function<void()>& body) {
  EXPECT_THAT(run_as_processes(1, [&](Communicator&) { body(); }), Each(0));
}

void limit_locked_memory(rlim_t bytes) {
  const rlimit limit{bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> none{};
  ASSERT_EQ(syscall(SYS_capset, &header, none.data()), 0);
}

TEST(SoftRoce, TheDoctorFindsItUsable) {
  in_child([] {
    const doctor::Machine machine = doctor::examine_machine(kernels::target_name(), ucx::survey);
    ASSERT_EQ(machine.rdma.usable.size(), 1);
    EXPECT_THAT(machine.rdma.usable[0].describe(), HasSubstr("RoCE v2 on eth0"));
    EXPECT_THAT(machine.ucx.value().resources, ::testing::Contains("rc_verbs/rxe0:1"));
    EXPECT_THAT(doctor::problems_of(machine), IsEmpty());
  });
}

TEST(SoftRoce, VerbsAreChosenAndCarryEveryByte) {
  constexpr std::size_t bytes = 2 * mib;
  constexpr std::size_t packet = 1024;  // RoCE's MTU on an Ethernet of 1500 bytes.
  const std::size_t before = packets_sent();
  const auto statuses = run_as_processes(4, [&](Communicator& comm) {
    EXPECT_EQ(comm.transport_to(3 - comm.rank()), "rc_verbs/rxe0:1");
    expect_right_sum(comm, bytes);
  });
  EXPECT_THAT(statuses, Each(0));
  // Each of the two nodes sends as many bytes as the array has.
  EXPECT_GE(packets_sent() - before, 2 * bytes / packet);
}

TEST(SoftRoce, TheLeastLockedMemoryThatTheDoctorAcceptsIsEnough) {
  in_child([] {
    limit_locked_memory(512 * mib);
    setenv("SHOAL_REQUIRE_RDMA", "1", 1);
    EXPECT_THAT(run_as_processes(4, [](auto& comm) { expect_right_sum(comm, 2 * mib); }), Each(0));
  });
}

TEST(SoftRoce, ALowLockedMemoryLimitGivesTcpAndOneWarning) {
  in_child([] {
    limit_locked_memory(64 * kib);
    const std::size_t before = packets_sent();
    const ScratchFolder folder;
    ASSERT_NE(std::freopen((folder.path() / "log").c_str(), "w", stderr), nullptr);
    const auto statuses = run_as_processes(4, [](Communicator& comm) {
      EXPECT_THAT(comm.transport_to(3 - comm.rank()), StartsWith("tcp/"));
      expect_right_sum(comm, mib);
    });
    std::string log;
    std::getline(std::ifstream(folder.path() / "log"), log, '\0');
    EXPECT_THAT(statuses, Each(0));
    EXPECT_THAT(log, AllOf(HasSubstr("limit is 64 KiB"), HasSubstr("ulimit -l unlimited")));
    EXPECT_EQ(log.rfind("shoal: warning"), 0) << log;
    EXPECT_EQ(packets_sent(), before);
  });
}

TEST(SoftRoce, ALowLockedMemoryLimitFailsAllRanksIfRdmaIsRequired) {
  in_child([] {
    limit_locked_memory(64 * kib);
    setenv("SHOAL_REQUIRE_RDMA", "1", 1);
    const ScratchFolder folder;
    on_threads(4, [&](int rank) {
      FileStore store(folder.path());
      EXPECT_THAT(error_of(ErrorKind::system, [&] { const Communicator comm(store, rank, 4); }),
                  AllOf(HasSubstr("SHOAL_REQUIRE_RDMA"), HasSubstr("limit is 64 KiB")));
    });
  });
}

TEST(SoftRoce, WorkersWhosePeerNeverAnsweredAreKeptOnlyUpToALimit) {
  in_child([] {
    const ucx::Route route{true, "rxe0:1"};
    const ucx::Worker silent(route);
    for (int count = 0; count < ucx::Worker::most_abandoned; ++count) {
      ucx::Worker(route).connect(1, silent.address());
    }
    EXPECT_THAT(error_of(ErrorKind::system, [&] { const ucx::Worker refused(route); }),
                HasSubstr("never answered"));
    run_as_threads(2, [](Communicator& comm) {
      EXPECT_THAT(comm.transport_to(1 - comm.rank()), StartsWith("tcp/"));
    });
  });
}

// Verbs have no connection that the kernel closes for a dead process. With two ranks the victim has
// no neighbour to tell of its death either.
TEST(SoftRoce, AKilledRankIsNamed) {
  auto* death = static_cast<std::atomic<Clock::time_point>*>(
      mmap(nullptr, kib, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (const int size : {4, 2}) {
    const auto statuses = run_as_processes(size, [&](Communicator& comm) {
      expect_right_sum(comm, mib);
      comm.barrier();
      if (comm.rank() == 1) {
        std::this_thread::sleep_for(1s);
        *death = Clock::now();
        raise(SIGKILL);
      }
      comm.set_timeout(10s);  // Far less than the adapter's retries take.
      EXPECT_THAT(error_of(ErrorKind::peer_lost, [&] { comm.barrier(); }), HasSubstr("rank 1"));
      std::print("Rank {} of {} named it after {} ms.\n", comm.rank(), size,
                 (Clock::now() - death->load()) / 1ms);
    });
    std::vector<int> expected(size);
    expected[1] = SIGKILL;
    EXPECT_EQ(statuses, expected);
  }
  munmap(death, kib);
}

}  // namespace
}  // namespace shoal::testing
