#include "kernels/reduce/reduce.h"

#include <array>
#include <complex>
#include <limits>
#include <utility>

#include "kernels/fixture.h"
#include "kernels/reference.h"

namespace shoal::testing {
namespace {

using reference::Bytes;

std::vector<std::pair<DataType, ReduceOp>> defined_reductions() {
  std::vector<std::pair<DataType, ReduceOp>> reductions;
  for (int t = 0; t <= static_cast<int>(DataType::byte); ++t) {
    for (int o = 0; o <= static_cast<int>(ReduceOp::premul_sum); ++o) {
      const auto type = static_cast<DataType>(t);
      const auto op = static_cast<ReduceOp>(o);
      if (is_defined(op, type)) reductions.emplace_back(type, op);
    }
  }
  return reductions;
}

// The values at which arithmetic on `type` changes behaviour, as the bits of one real number.
std::vector<std::uint64_t> edge_values(DataType type) {
  if (!reference::is_floating(type)) {
    const std::uint64_t sign = std::uint64_t{1} << (8 * size_of(type) - 1);
    return {0, 1, 2, sign - 1, sign, sign + 1, ~std::uint64_t{0}};
  }
  return reference::visit_float(type, []<class Format>(Format) {
    const std::uint64_t normal = std::uint64_t{1} << Format::fraction_bits;
    const std::uint64_t one = Format::encode(1);
    const std::uint64_t infinity = Format::encode(std::numeric_limits<float>::infinity());
    const std::uint64_t sign = Format::encode(-0.0f);
    std::vector<std::uint64_t> values;
    for (const std::uint64_t magnitude :
         std::to_array<std::uint64_t>({0, 1, 3, normal - 1, normal, one, one + 1, infinity - 1,
                                       infinity, infinity + 1, sign - 1})) {
      values.insert(values.end(), {magnitude, magnitude | sign});
    }
    return values;
  });
}

// Reduces one element from each source.
template <class T>
T reduce_values(DataType type, ReduceOp op, const std::vector<T>& values,
                const std::vector<double>& factors = {}) {
  std::vector<const std::byte*> sources;
  sources.reserve(values.size());
  for (const T& value : values) sources.push_back(reinterpret_cast<const std::byte*>(&value));
  T result{};
  const std::array destinations{reinterpret_cast<std::byte*>(&result)};
  kernels::reduce({type, op, sources, factors, destinations, 1});
  return result;
}

class Reduce : public OnEveryTarget {
 protected:
  // Compares with the reference, at random alignments, with one to three destinations of which each
  // may be a source. Whatever is not a destination must stay as it was.
  ::testing::AssertionResult matches(DataType type, ReduceOp op, const std::vector<Bytes>& inputs,
                                     const std::vector<double>& factors) {
    const Bytes result = reference_reduce(type, op, inputs, factors);
    std::vector<Bytes> expected = inputs;
    expected.resize(inputs.size() + 2, Bytes(result.size()));

    std::vector<GuardedBuffer> buffers;
    buffers.reserve(expected.size());
    for (const Bytes& contents : expected) buffers.emplace_back(contents, below(64));
    std::vector<const std::byte*> sources(inputs.size());
    for (std::size_t i = 0; i < sources.size(); ++i) sources[i] = buffers[i].data();
    std::vector<std::byte*> destinations(1 + below(3));
    for (std::byte*& destination : destinations) {
      const std::size_t chosen = below(buffers.size());
      destination = buffers[chosen].data();
      expected[chosen] = result;
    }

    kernels::reduce({type, op, sources, factors, destinations, result.size() / size_of(type)});

    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (auto outcome = buffers[i].holds(expected[i]); !outcome) {
        return outcome << " in buffer " << i << " after " << name_of(op) << " of " << inputs.size()
                       << " " << name_of(type) << " sources";
      }
    }
    return ::testing::AssertionSuccess();
  }

  std::vector<double> random_factors(std::size_t count) {
    std::vector<double> factors(count);
    for (double& factor : factors) factor = std::uniform_real_distribution(-2.0, 2.0)(random_);
    return factors;
  }

  std::vector<Bytes> random_inputs(DataType type, std::size_t sources, std::size_t count) {
    std::vector<Bytes> inputs(sources);
    for (Bytes& input : inputs) input = random_elements(type, count, random_);
    return inputs;
  }
};

TEST_P(Reduce, AwkwardLengthsAndSourceCounts) {
  for (const auto& [type, op] : defined_reductions()) {
    for (const std::size_t sources : {1, 2, 3, 4, 5, 6, 7, 8, 9, 33}) {
      for (const std::size_t count : {0, 1, 3, 16, 31, 64, 129, 341}) {
        ASSERT_TRUE(
            matches(type, op, random_inputs(type, sources, count), random_factors(sources)));
      }
    }
  }
}

TEST_P(Reduce, ArbitraryBitPatterns) {
  for (const auto& [type, op] : defined_reductions()) {
    const auto inputs = random_inputs(DataType::byte, 3, 2001 * size_of(type));
    ASSERT_TRUE(matches(type, op, inputs, random_factors(3)));
  }
}

TEST_P(Reduce, EdgeValues) {
  for (const auto& [type, op] : defined_reductions()) {
    const auto values = edge_values(type);
    const std::size_t width = size_of(type) / (reference::is_complex(type) ? 2 : 1);
    for (const std::size_t sources : {1, 2, 3}) {
      for (const std::size_t count : {7, 3001}) {
        std::vector<Bytes> inputs(sources, Bytes(count * size_of(type)));
        for (Bytes& input : inputs) {
          for (std::size_t at = 0; at < input.size(); at += width) {
            std::memcpy(&input[at], &values[below(values.size())], width);
          }
        }
        ASSERT_TRUE(matches(type, op, inputs, random_factors(sources)));
      }
    }
  }
}

TEST_P(Reduce, EverySixteenBitPattern) {
  constexpr std::size_t count = 1 << 16;
  Bytes all(2 * count);
  Bytes next(2 * count);
  for (std::size_t i = 0; i < count; ++i) {
    reference::write(all, i, static_cast<std::uint16_t>(i));
    reference::write(next, i, static_cast<std::uint16_t>(i + 1));
  }
  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    EXPECT_TRUE(matches(type, ReduceOp::sum, {all}, {}));
    // The midpoint of every two neighbours is a tie. The other factors land just beside it.
    for (const double factor : {0.5, 0.5 - 0x1p-23, 0.5 + 0x1p-23}) {
      EXPECT_TRUE(matches(type, ReduceOp::premul_sum, {all, next}, {0.5, factor}));
    }
    EXPECT_TRUE(matches(type, ReduceOp::sum, {all, random_elements(type, count, random_)}, {}));
  }
}

// Exact allocations let AddressSanitizer see a read outside a source, which guard bytes cannot.
TEST_P(Reduce, ReadsOnlyItsSources) {
  for (const auto& [type, op] : defined_reductions()) {
    for (std::size_t count = 0; count <= 65; ++count) {
      auto inputs = random_inputs(type, 2, count);
      const auto factors = random_factors(2);
      const Bytes expected = reference_reduce(type, op, inputs, factors);
      const std::array<const std::byte*, 2> sources{inputs[0].data(), inputs[1].data()};
      const std::array destinations{inputs[0].data(), inputs[1].data()};
      kernels::reduce({type, op, sources, factors, destinations, count});
      ASSERT_EQ(inputs, std::vector(2, expected)) << name_of(op) << " of " << name_of(type);
    }
  }
}

TEST_P(Reduce, SixteenBitFloatsRoundOnceToNearestEven) {
  const auto sum = [](DataType type, const std::vector<std::uint16_t>& values) {
    return reduce_values(type, ReduceOp::sum, values);
  };
  EXPECT_EQ(sum(DataType::bfloat16, {0x4380, 0x3f80}), 0x4380);          // 256 + 1 = 256
  EXPECT_EQ(sum(DataType::bfloat16, {0x4381, 0x3f80}), 0x4382);          // 258 + 1 = 260
  EXPECT_EQ(sum(DataType::bfloat16, {0x4380, 0x3f80, 0x3f80}), 0x4381);  // 256 + 1 + 1 = 258
  EXPECT_EQ(sum(DataType::bfloat16, {0x7f80, 0xff80}), 0x7fc0);          // inf - inf = NaN
  EXPECT_EQ(sum(DataType::float16, {0x6800, 0x3c00}), 0x6800);           // 2048 + 1 = 2048
  EXPECT_EQ(sum(DataType::float16, {0x7bff, 0x4c00}), 0x7c00);           // 65504 + 16 = inf
  EXPECT_EQ(sum(DataType::float16, {0x7bff, 0x7bff, 0xfbff}), 0x7bff);   // x + x - x = x
  EXPECT_EQ(sum(DataType::float16, {0x7c00, 0xfc00}), 0x7e00);           // inf - inf = NaN
}

TEST_P(Reduce, KnownResults) {
  constexpr auto largest = std::numeric_limits<std::uint64_t>::max();
  constexpr auto nan = std::numeric_limits<float>::quiet_NaN();
  using Complex = std::complex<float>;
  EXPECT_EQ(reduce_values<std::uint64_t>(DataType::uint64, ReduceOp::avg, {largest, largest}),
            largest);
  EXPECT_EQ(reduce_values<std::int8_t>(DataType::int8, ReduceOp::avg, {-128, -127}), -127);
  EXPECT_EQ(reduce_values<std::int8_t>(DataType::int8, ReduceOp::sum, {127, 1}), -128);
  EXPECT_EQ(reduce_values<std::uint8_t>(DataType::boolean, ReduceOp::bit_and, {2, 4}), 1);
  EXPECT_EQ(reduce_values<std::uint8_t>(DataType::boolean, ReduceOp::sum, {128, 128}), 1);
  EXPECT_EQ(reduce_values<float>(DataType::float32, ReduceOp::avg, {1, 2, 2}), 5.0f / 3);
  EXPECT_EQ(reduce_values<float>(DataType::float32, ReduceOp::premul_sum, {1, 2}, {3, 4}), 11);
  EXPECT_EQ(reduce_values<Complex>(DataType::complex64, ReduceOp::product, {{1, 2}, {3, 4}}),
            Complex(-5, 10));
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    EXPECT_TRUE(std::isnan(reduce_values<float>(DataType::float32, op, {1, nan, 2})));
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Reduce, Reduce::targets(), Reduce::name);

}  // namespace
}  // namespace shoal::testing
