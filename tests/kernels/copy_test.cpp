#include "kernels/copy.h"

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

TEST_P(Copy, NothingNeedsNoPointers) {
  kernels::copy(nullptr, nullptr, 0);
  kernels::stream(nullptr, nullptr, 0);
}

INSTANTIATE_TEST_SUITE_P(Targets, Copy, Copy::targets(), Copy::name);

}  // namespace
}  // namespace shoal::testing
