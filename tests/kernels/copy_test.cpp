#include "kernels/copy/copy.h"

#include "kernels/reference.h"

#include "kernels/fixture.h"
#include "kernels/reference.h"

namespace shoal::testing {
namespace {

class Copy : public OnEveryTarget {
 protected:
  void check(std::size_t bytes, std::size_t offset) {
    // An allocation that ends with the source lets AddressSanitizer see a read past it.
    const std::size_t skipped = below(64);
    const auto source = random_elements(DataType::byte, skipped + bytes, random_);
    const std::byte* from = source.data() + skipped;
    for (const auto kernel : {kernels::copy, kernels::stream}) {
      GuardedBuffer to(std::vector<std::byte>(bytes), offset);
      kernel(to.data(), from, bytes);
      ASSERT_TRUE(to.holds({from, from + bytes}))
          << (kernel == kernels::copy ? "copy" : "stream") << " to offset " << offset;
    }
  }
};

TEST_P(Copy, EveryShortLengthAtEveryAlignment) {
  for (std::size_t bytes = 0; bytes <= 520; ++bytes) {
    for (std::size_t offset = 0; offset < 64; ++offset) {
      ASSERT_NO_FATAL_FAILURE(check(bytes, offset));
    }
  }
}

TEST_P(Copy, LongRanges) {
  for (const std::size_t bytes : {4095, 4096, 65536, 1000003}) {
    for (const std::size_t offset : {0, 1, 16, 63}) check(bytes, offset);
  }
}

TEST_P(Copy, TogetherEmptiesAndRefillsABuffer) {
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::byte> box = random_elements(DataType::byte, 5000, random);
    const std::vector<std::byte> next = random_elements(DataType::byte, random() % 5000, random);
    const std::size_t bytes = random() % 5000;
    const std::size_t offset = random() % 64;
    std::vector<std::byte> out(5100);
    std::vector<std::byte> expected_out = out;
    std::copy_n(box.data(), bytes, expected_out.data() + offset);
    std::vector<std::byte> expected_box = box;
    std::copy(next.begin(), next.end(), expected_box.begin());

    kernels::copy_together(std::array{
        kernels::Copy{}, kernels::Copy{out.data() + offset, box.data(), bytes, trial % 2 == 0},
        kernels::Copy{box.data(), next.data(), next.size()}});
    ASSERT_TRUE(out == expected_out && box == expected_box) << "trial " << trial;
  }
}

TEST_P(Copy, NothingNeedsNoPointers) {
  kernels::copy(nullptr, nullptr, 0);
  kernels::stream(nullptr, nullptr, 0);
}

INSTANTIATE_TEST_SUITE_P(Targets, Copy, Copy::targets(), Copy::name);

}  // namespace
}  // namespace shoal::testing
