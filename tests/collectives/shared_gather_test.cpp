// all_gather_shared, on threads, for which ordinary memory is shared.

#include <numeric>

#include "ranks.h"

namespace shoal::testing {
namespace {

// `in_place` picks the ranks that write their part themselves.
void check_shared_gather(const char* layout, std::size_t count, bool (*in_place)(int)) {
  constexpr int size = 3;
  const Setting split("SHOAL_SPLIT", layout);
  std::vector<std::vector<int>> by_node(size, std::vector<int>(size * count, -1));
  std::vector<int> expected(size * count);
  std::ranges::iota(expected, 0);
  run_as_threads(size, [&](Communicator& comm) {
    std::vector<int>& parts = by_node[comm.node_of(comm.rank())];
    const auto mine = std::span(expected).subspan(comm.rank() * count, count);
    if (in_place(comm.rank())) {
      std::ranges::copy(mine, std::span(parts).subspan(comm.rank() * count).begin());
      comm.all_gather_shared(parts);
    } else {
      comm.all_gather_shared(mine, parts);
    }
    EXPECT_TRUE(parts == expected) << layout << ", " << count << " elements";
  });
}

TEST(SharedGather, EveryPartArrivesWhereverItWas) {
  for (const char* layout : {"0,0,0", "0,1,0"}) {
    for (const std::size_t count : {1, 100'003}) {
      check_shared_gather(layout, count, [](int) { return false; });
      check_shared_gather(layout, count, [](int rank) { return rank == 1; });
      check_shared_gather(layout, count, [](int) { return true; });
    }
  }
}

}  // namespace
}  // namespace shoal::testing
