#include "kernels/copy/strided.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace shoal::kernels {
namespace {

void backwards(std::size_t count, const std::function<void(std::size_t, std::size_t)>& task) {
  while (count-- > 0) task(count, count + 1);
}

TEST(Strided, PacksAndUnpacksAnyOrderGapsAndDirection) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 150; ++trial) {
    const std::int64_t width = std::int64_t{1} << trial % 5;
    const std::size_t dimensions = 1 + random() % 4;
    const unsigned longest = std::array{150'000U, 400U, 70U, 12U}[dimensions - 1];
    std::vector<std::int64_t> shape(dimensions);
    std::vector<std::int64_t> strides(dimensions);
    std::vector<std::size_t> order(dimensions);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    std::int64_t extent = 1;
    std::int64_t first = 0;
    std::int64_t count = 1;
    for (const std::size_t axis : order) {
      shape[axis] = 1 + static_cast<std::int64_t>(random() % longest);
      const std::int64_t stride = extent * (random() % 4 == 0 ? 2 : 1);
      const bool is_reversed = random() % 5 == 0;
      strides[axis] = is_reversed ? -stride : stride;
      if (is_reversed) first += (shape[axis] - 1) * stride;
      extent = shape[axis] * stride;
      count *= shape[axis];
    }

    std::vector<std::byte> spread(extent * width);
    for (std::byte& byte : spread) byte = static_cast<std::byte>(random());
    std::vector<std::byte> expected(count * width);
    std::vector<std::byte> expected_back(spread.size());
    for (std::int64_t index = 0; index < count; ++index) {
      std::int64_t at = first;
      std::int64_t rest = index;
      for (std::size_t axis = dimensions; axis-- > 0; rest /= shape[axis]) {
        at += rest % shape[axis] * strides[axis];
      }
      std::copy_n(&spread[at * width], width, &expected[index * width]);
      std::copy_n(&spread[at * width], width, &expected_back[at * width]);
    }

    std::vector<std::byte> packed(expected.size());
    Strided(&spread[first * width], width, shape, strides).pack(packed.data(), backwards);
    ASSERT_TRUE(packed == expected) << "trial " << trial;
    std::vector<std::byte> back(spread.size());
    Strided(&back[first * width], width, shape, strides).unpack(packed.data());
    ASSERT_TRUE(back == expected_back) << "trial " << trial;
  }
}

}  // namespace
}  // namespace shoal::kernels
