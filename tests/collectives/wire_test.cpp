// Narrow formats between nodes.

#include <random>

#include "ranks.h"

namespace shoal::testing {
namespace {

// Small integers times a power of two, with 7 among any few. Both formats hold them exactly.
std::vector<float> sevens(std::size_t count, int first, float factor) {
  std::vector<float> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = factor * (i % 4 == 0 ? 7 : (i + first) % 7);
  return values;
}

TEST(ClusterWire, WhatAFormatHoldsArrivesExactlyInItsPlace) {
  const Setting split("SHOAL_SPLIT", "0,1,0,2,1");
  run_as_threads(5, [](Communicator& comm) {
    std::mt19937 random(1);
    for (int turn = 0; turn < 6; ++turn) {
      const WireFormat format = turn % 2 == 0 ? WireFormat::float8 : WireFormat::bfloat16;
      Residuals residuals;
      // One rank has all of the sum, so that it is exact too.
      const float mine = comm.rank() == turn % comm.size() ? 1 : 0;
      const std::size_t count = 20'000 + random() % 150'000;

      std::vector<float> sum = sevens(comm.size() * count, 0, mine);
      comm.all_reduce(sum, sum, Reduction::premul_sum(2), {format, &residuals});
      ASSERT_TRUE(sum == sevens(sum.size(), 0, 2));

      std::vector<std::vector<float>> pieces;
      for (int rank = 0; rank < comm.size(); ++rank) {
        pieces.push_back(sevens(rank == turn ? 0 : count >> rank, rank, mine));
      }
      std::vector<float> piece(pieces[comm.rank()].size());
      comm.reduce_scatter(std::vector<Input>(pieces.begin(), pieces.end()), piece, {},
                          {format, &residuals});
      ASSERT_TRUE(piece == sevens(piece.size(), comm.rank(), 1));

      // No narrow format could hold these, but it can hold their difference from the output.
      const auto part_of = [&](int rank) {
        std::vector<float> part = sevens(count, rank, 1);
        for (float& value : part) value += 100'001;
        return part;
      };
      std::vector<float> whole(comm.size() * count, 100'001);
      comm.all_gather(part_of(comm.rank()), whole, {.format = format, .as_difference = true});
      for (int rank = 0; rank < comm.size(); ++rank) {
        ASSERT_TRUE(
            std::ranges::equal(std::span(whole).subspan(rank * count, count), part_of(rank)));
      }
    }
  });
}

}  // namespace
}  // namespace shoal::testing
