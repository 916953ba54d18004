#include <cstring>
#include <numeric>

#include "ranks.h"

namespace shoal::testing {
namespace {

TEST(Sizes, OutputsTooLargeForTheCacheAreRight) {
  run_as_threads(2, [](Communicator& comm) {
    constexpr int count = 3'000'001;
    for (const bool shared : {false, true}) {
      const SharedBuffer buffer(sizeof(int) * 2 * count);
      std::vector<int> ordinary(2L * count);
      const std::span whole = shared ? buffer.as<int>() : std::span(ordinary);
      std::iota(whole.begin(), whole.end(), 0);
      std::vector<int> sums(count);
      comm.reduce_scatter(whole, sums);
      std::vector<int> gathered(2L * count);
      comm.all_gather(sums, gathered);
      comm.all_reduce(whole);
      for (int i = 0; i < 2 * count; ++i) {
        ASSERT_EQ(gathered[i], 2 * i);
        ASSERT_EQ(whole[i], 2 * i);
      }
    }
  });
}

TEST(Sizes, CountsPast32BitsAreRight) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "too large for a sanitizer";
#endif
  if (sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE) < 6L << 30) {
    GTEST_SKIP() << "needs 6 GiB of free memory";
  }
  run_as_threads(2, [](Communicator& comm) {
    constexpr std::size_t count = (std::size_t{1} << 32) + 4099;
    constexpr std::array<std::size_t, 4> marks{0, count / 2, std::size_t{1} << 32, count - 1};
    // Pages of zeros that are only read take no memory, so only the root's array does.
    const std::unique_ptr<void, decltype(&std::free)> memory(std::calloc(count, 1), &std::free);
    const std::span data(static_cast<std::uint8_t*>(memory.get()), count);
    for (const std::size_t mark : marks) data[mark] = 1 + comm.rank();
    comm.reduce(data, data, 0);
    for (const std::size_t mark : marks) EXPECT_EQ(data[mark], comm.rank() == 0 ? 3 : 2);
  });
}

TEST(Sizes, ManyRanks) {
  run_as_threads(40, [](Communicator& comm) {
    std::vector<int> values(100'000, comm.rank());
    comm.all_reduce(values);
    EXPECT_EQ(std::ranges::count(values, 39 * 40 / 2), std::ssize(values));
  });
}

}  // namespace
}  // namespace shoal::testing
