#include "host/block_cache.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/numbers.h"

namespace shoal::testing {
namespace {

TEST(BlockCache, KeepsTheNewestBlocksThatFitItsLimit) {
  host::BlockCache cache;
  cache.set_limit(5 * mib / 2);
  const std::array blocks{std::malloc(mib), std::malloc(mib), std::malloc(mib),
                          std::malloc(3 * mib)};
  for (void* block : blocks) cache.release(block);

  EXPECT_EQ(cache.reuse(3 * mib), nullptr);
  EXPECT_EQ(cache.reuse(mib / 2), nullptr);
  std::array reused{cache.reuse(mib - kib), cache.reuse(mib - kib)};
  EXPECT_TRUE(std::is_permutation(reused.begin(), reused.end(), blocks.begin() + 1));
  EXPECT_EQ(cache.reuse(mib - kib), nullptr);

  for (void* block : reused) cache.release(block);
  cache.set_limit(0);
  EXPECT_EQ(cache.reuse(mib - kib), nullptr);
}

}  // namespace
}  // namespace shoal::testing
