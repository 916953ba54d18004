#pragma once

#include "kernels/simd/targets.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace shoal::testing {

// Runs a test once for each instruction set that this machine has.
class OnEveryTarget : public ::testing::TestWithParam<std::int64_t> {
 public:
  static auto targets() { return ::testing::ValuesIn(hwy::SupportedAndGeneratedTargets()); }
  static std::string name(const ::testing::TestParamInfo<std::int64_t>& info) {
    return hwy::TargetName(info.param);
  }

 protected:
  void SetUp() override {
    hwy::SetSupportedTargetsForTest(GetParam());
    ASSERT_EQ(kernels::target_name(), hwy::TargetName(GetParam()))
        << "libshoal and this program must share one copy of Highway";
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  std::size_t below(std::size_t limit) { return random_() % limit; }

  std::mt19937_64 random_{1};
};

// Bytes that start `offset` past the start of a cache line, between guard bytes.
class GuardedBuffer {
 public:
  GuardedBuffer(const std::vector<std::byte>& contents, std::size_t offset)
      : storage_(contents.size() + offset + 2 * margin, guard), size_(contents.size()) {
    start_ = margin - reinterpret_cast<std::uintptr_t>(storage_.data()) % 64 + offset;
    std::ranges::copy(contents, data());
  }

  std::byte* data() { return storage_.data() + start_; }

  // Whether the contents are `expected` and the guards are untouched.
  ::testing::AssertionResult holds(const std::vector<std::byte>& expected) const {
    for (std::size_t at = 0; at < storage_.size(); ++at) {
      const std::byte wanted = at - start_ < size_ ? expected[at - start_] : guard;
      if (storage_[at] == wanted) continue;
      return ::testing::AssertionFailure()
             << "byte " << static_cast<std::ptrdiff_t>(at - start_) << " of " << size_ << " is "
             << static_cast<int>(storage_[at]) << ", not " << static_cast<int>(wanted);
    }
    return ::testing::AssertionSuccess();
  }

 private:
  static constexpr std::size_t margin = 128;
  static constexpr std::byte guard{0xa5};

  std::vector<std::byte> storage_;
  std::size_t size_;
  std::size_t start_;
};

}  // namespace shoal::testing
