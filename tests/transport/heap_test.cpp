#include "transport/shm/heap.h"

#include <sys/stat.h>

#include <algorithm>
#include <random>

#include "ranks.h"
#include "transport/ucx/keepalive.h"

namespace shoal::testing {
namespace {

struct stat status_of(const shm::Heap& heap) {
  struct stat status{};
  fstat(heap.descriptor(), &status);
  return status;
}

TEST(Heap, LiveBlocksNeverShareBytesAndTheFileStaysBounded) {
  shm::Heap heap;
  std::mt19937_64 random(1);
  std::vector<std::pair<std::span<std::byte>, std::byte>> live(20);
  for (int step = 0; step < 3000; ++step) {
    auto& [block, mark] = live[random() % live.size()];
    ASSERT_EQ(std::ranges::count(block, mark), std::ssize(block));
    heap.release(block.data());
    const std::size_t bytes = 1 + random() % (400 * kib);
    block = {heap.allocate(bytes), std::min(bytes, 5 * kib)};
    mark = static_cast<std::byte>(step);
    std::ranges::fill(block, mark);
  }
  EXPECT_LT(status_of(heap).st_size, 64 * mib);
}

TEST(Heap, GivesLargeBlocksBackToTheSystem) {
  shm::Heap heap;
  std::byte* block = heap.allocate(300 * mib);
  std::fill_n(block, mib, std::byte{1});
  EXPECT_GT(status_of(heap).st_blocks, 0);
  heap.release(block);
  EXPECT_EQ(status_of(heap).st_blocks, 0);
}

TEST(Heap, KnowsOnlyRangesInsideItsBlocks) {
  shm::Heap heap;
  std::byte* block = heap.allocate(64 * kib);
  const std::vector<std::byte> other(100);
  EXPECT_EQ(heap.address_of({block + 8, 100}).value().offset, 8);
  EXPECT_FALSE(heap.address_of({block + 8, 64 * kib}));
  EXPECT_FALSE(heap.address_of(other));
}

TEST(Heap, AWithdrawnBlockKeepsItsContentsAndIgnoresLateWrites) {
  const ucx::Keepalive loads_ucx("lo");  // Which hooks the functions that map memory.
  shm::Heap heap;
  const std::span block(heap.allocate(64 * kib), 64 * kib);
  const Mapping peers_view(heap.descriptor(), 0, block.size());
  std::ranges::fill(block, std::byte{1});
  heap.withdraw(block);
  std::fill_n(peers_view.data(), block.size(), std::byte{2});
  EXPECT_THAT(block, ::testing::Each(std::byte{1}));
  EXPECT_FALSE(heap.address_of(block));
  heap.release(block.data());
  EXPECT_NE(heap.address_of({heap.allocate(64 * kib), 1}).value().offset, 0);
}

TEST(SharedBuffer, RefusesMoreThanTheMachineHas) {
  EXPECT_THAT(error_of(ErrorKind::system, [] { SharedBuffer(std::size_t{1} << 60); }),
              ::testing::HasSubstr("this machine has"));
}

TEST(SharedBuffer, OutlivesAForkedChildsCopy) {
  SharedBuffer buffer(300 * mib);
  buffer.data()[0] = std::byte{7};
  const pid_t child = fork();
  if (child == 0) {
    buffer = SharedBuffer(mib);
    buffer.data()[0] = std::byte{8};
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  EXPECT_EQ(buffer.data()[0], std::byte{7});
}

}  // namespace
}  // namespace shoal::testing
