#include <bit>
#include <cmath>
#include <numeric>

#include "kernels/fixture.h"
#include "kernels/float8/packing.h"
#include "kernels/float8/quantize.h"
#include "kernels/optim/packed_update.h"

namespace shoal::kernels {
namespace {

using float8::bits_of;
using testing::GuardedBuffer;

constexpr std::array<std::pair<DataType, float8::Format>, 4> formats{{
    {DataType::float8_e4m3fn, float8::e4m3fn},
    {DataType::float8_e5m2, float8::e5m2},
    {DataType::float8_e4m3fnuz, float8::e4m3fnuz},
    {DataType::float8_e5m2fnuz, float8::e5m2fnuz},
}};

// Backwards and one at a time, as no real pool would.
const ParallelFor task_by_task = [](std::size_t count, const auto& task) {
  while (count-- > 0) task(count, count + 1);
};

template <class T>
std::vector<std::byte> bytes_of(const std::vector<T>& values) {
  const auto bytes = std::as_bytes(std::span(values));
  return {bytes.begin(), bytes.end()};
}

bool is_same(float one, float other) {
  return bits_of(one) == bits_of(other) || (std::isnan(one) && std::isnan(other));
}

class Float8 : public testing::OnEveryTarget {
 protected:
  // Over many binades.
  std::vector<float> noise(std::size_t count) {
    std::vector<float> values(count);
    for (float& value : values) {
      value = std::ldexp(static_cast<float>(below(1 << 24)) - (1 << 23), -23 - below(20));
    }
    return values;
  }

  static std::vector<float> through(Packing packing, const std::vector<float>& values,
                                    const PackOptions& options = {}) {
    std::vector<std::byte> packed(packed_bytes(packing, values.size()));
    pack(packing, values, packed.data(), options);
    std::vector<float> result(values.size());
    const std::byte* source = packed.data();
    unpack(packing, {&source, 1}, result);
    return result;
  }
};

TEST(Float8Formulas, EncodingPicksTheNearestCodeAndTheEvenOneOfTwo) {
  for (const float8::Format format :
       {float8::e4m3fn, float8::e5m2, float8::e4m3fnuz, float8::e5m2fnuz, float8::unsigned_e5m3}) {
    EXPECT_EQ(float8::decode(format, format.largest_code), format.largest);
    EXPECT_EQ(float8::encode(format, 3e38f), format.largest_code);
    for (int code = 0; code < format.largest_code; ++code) {
      const float low = float8::decode(format, code);
      const float middle = (low + float8::decode(format, code + 1)) / 2;
      EXPECT_EQ(float8::encode(format, std::nextafter(middle, 0.f)), code);
      EXPECT_EQ(float8::encode(format, middle), code + code % 2);
      EXPECT_EQ(float8::encode(format, std::nextafter(middle, INFINITY)), code + 1);
      EXPECT_EQ(float8::encode(format, low, float8::dither_for(1, code)), code);
    }
  }
}

TEST_P(Float8, CastsFollowTheFormulas) {
  std::vector<float> values;
  for (std::uint32_t high = 0; high < 1 << 13; ++high) {
    for (const std::uint32_t low : {0, 1, 0x7ffff}) {
      values.push_back(std::bit_cast<float>(high << 19 | low));
    }
  }
  std::vector<std::uint8_t> all_codes(256);
  std::iota(all_codes.begin(), all_codes.end(), 0);

  for (const auto& [type, format] : formats) {
    const std::size_t count = values.size();
    std::vector<std::uint8_t> codes(count);
    quantize({1, count, 1, count}, ScaleRule::one, type, values, {codes.data(), count, type}, {},
             task_by_task);
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_EQ(codes[i], float8::encode(format, values[i])) << values[i];
    }
    std::vector<float> decoded(256);
    dequantize({1, 256, 1, 256}, {all_codes.data(), 256, type}, std::array{1.f}, decoded,
               task_by_task);
    for (const int code : all_codes) {
      ASSERT_TRUE(is_same(decoded[code], float8::decode(format, code))) << code;
    }
  }
}

TEST_P(Float8, AnyGridOfBlocksFollowsTheFormulas) {
  std::vector<Grid> grids{{400, 401, 400, 401}, {400, 401, 400, 1},     {700, 401, 350, 7},
                          {600, 64, 1, 32},     {1, 140001, 1, 140000}, {300, 70, 3, 70}};
  for (int i = 0; i < 100; ++i) {
    grids.push_back(
        {1 + below(9), 1 + below(70), 1 + below(10), below(3) == 0 ? 1 : 1 + below(80)});
  }
  for (const Grid grid : grids) {
    const auto [type, format] = formats.at(below(formats.size()));
    const std::size_t count = grid.rows * grid.columns;
    const auto block_of = [&](std::size_t i) {
      return i / grid.columns / grid.block_rows * divide_up(grid.columns, grid.block_columns) +
             i % grid.columns / grid.block_columns;
    };
    const std::vector<float> values = noise(count);
    std::vector<float> scales(block_of(count - 1) + 1);
    for (std::size_t i = 0; i < count; ++i) {
      scales[block_of(i)] = std::max(scales[block_of(i)], std::abs(values[i]));
    }
    for (float& scale : scales) scale = float8::scale_for(format, scale);
    std::vector<std::uint8_t> codes(count);
    std::vector<float> rounded(count);
    for (std::size_t i = 0; i < count; ++i) {
      codes[i] = float8::encode(format, values[i] * scales[block_of(i)]);
      rounded[i] = float8::decode(format, codes[i]) / scales[block_of(i)];
    }

    SCOPED_TRACE(::testing::PrintToString(std::bit_cast<std::array<std::size_t, 4>>(grid)));
    GuardedBuffer got_codes(std::vector<std::byte>(count), below(64));
    std::vector<float> got_scales(scales.size());
    quantize(grid, ScaleRule::amax, type, values, {got_codes.data(), count, type}, got_scales,
             task_by_task);
    ASSERT_TRUE(got_scales == scales);
    ASSERT_TRUE(got_codes.holds(bytes_of(codes)));
    for (const bool in_one_pass : {false, true}) {
      GuardedBuffer got(std::vector<std::byte>(4 * count), below(64));
      const Output output(got.data(), count, DataType::float32);
      in_one_pass ? quantize(grid, ScaleRule::amax, type, values, output, {}, task_by_task)
                  : dequantize(grid, {codes.data(), count, type}, scales, output, task_by_task);
      ASSERT_TRUE(got.holds(bytes_of(rounded)));
    }
  }
}

TEST_P(Float8, PackingFollowsTheFormulas) {
  for (const Packing packing : {Packing::float8, Packing::first_moment, Packing::second_moment}) {
    const bool is_square = packing == Packing::second_moment;
    const float8::Format format = is_square ? float8::unsigned_e5m3 : float8::e4m3fn;
    for (const std::size_t count : {0, 1, 17, 256, 257, 1000}) {
      std::vector<float> values = noise(count);
      for (float& value : values) value *= is_square ? value : 1;
      std::vector<std::byte> expected;
      std::vector<float> decoded;
      for (std::size_t first = 0; first < count; first += packed_block) {
        const auto block = std::span(values).subspan(first, std::min(packed_block, count - first));
        const float amax = std::abs(std::ranges::max(block, {}, [](float v) { return v * v; }));
        const float unit = float8::unit_for(format, amax, packing != Packing::float8);
        std::ranges::copy(bytes_of(std::vector{unit}), std::back_inserter(expected));
        for (const float value : block) {
          const float dither =
              packing == Packing::float8 ? 0 : float8::dither_for(7, 90 + decoded.size());
          std::uint8_t code = float8::encode(format, value * (1 / unit), dither);
          if (is_square && value != 0 && code == 0) code = 1;
          expected.push_back(std::byte{code});
          decoded.push_back(float8::decode(format, code) * unit);
        }
      }
      const PackOptions options{.seed = 7, .first_element = 90};
      GuardedBuffer packed(std::vector<std::byte>(packed_bytes(packing, count)), below(64));
      pack(packing, values, packed.data(), options);
      EXPECT_TRUE(packed.holds(expected));
      EXPECT_EQ(through(packing, values, options), decoded);
      if (packing == Packing::float8) continue;
      EXPECT_EQ(through(packing, decoded), decoded);
      EXPECT_EQ(through(Packing::bfloat16, decoded), decoded);
    }
  }
}

TEST_P(Float8, PackingKeepsWhatIsFiniteSoAndWhatIsNot) {
  for (const Packing packing : {Packing::float8, Packing::first_moment, Packing::second_moment}) {
    for (const float odd : {NAN, INFINITY}) {
      std::vector<float> values(3 * packed_block);
      values[packed_block + 5] = odd;
      const std::vector<float> result = through(packing, values);
      for (std::size_t i = 0; i < values.size(); ++i) {
        ASSERT_TRUE(i / packed_block == 1 ? std::isnan(result[i]) : result[i] == 0);
      }
    }
  }
  EXPECT_FLOAT_EQ(through(Packing::float8, {3.4e38f, 1})[0], 3.4e38f);
  EXPECT_EQ(through(Packing::float8, {1e-45f})[0], 0);
  EXPECT_GT(through(Packing::second_moment, {1e30f, 1e-45f})[1], 0);
  EXPECT_GT(through(Packing::second_moment, {1e-45f})[0], 0);
}

TEST_P(Float8, ResidualsMakeUpForRoundingAndOutliveNoSpike) {
  for (const Packing packing : {Packing::float8, Packing::bfloat16}) {
    const std::vector<float> values = noise(300);
    std::vector<std::uint16_t> residuals(values.size());
    const PackOptions options{.residuals = residuals.data()};
    for (const float spike : {1e3f, 1e20f, INFINITY, NAN}) {
      std::vector<float> spiked = values;
      for (float& value : spiked) value *= spike;
      through(packing, spiked, options);
      ASSERT_EQ(through(packing, values, options), through(packing, values));
    }
    constexpr int turns = 200;
    std::vector<double> sums(values.size());
    for (int turn = 0; turn < turns; ++turn) {
      std::ranges::transform(sums, through(packing, values, options), sums.begin(), std::plus());
    }
    const double tolerance = packing == Packing::float8 ? 1e-3 : 1e-4;
    for (std::size_t i = 0; i < sums.size(); ++i)
      ASSERT_NEAR(sums[i] / turns, values[i], tolerance);
  }
}

TEST_P(Float8, ADifferenceLeavesEqualValuesAloneEvenIfNotFinite) {
  std::vector<float> visible{-INFINITY, 5, 1000};
  const std::vector<float> exact{-INFINITY, 5, 1000.25};
  std::vector<std::byte> packed(packed_bytes(Packing::float8, 3));
  pack(Packing::float8, exact, packed.data(), {.base = Input(visible).data});
  const std::byte* source = packed.data();
  unpack(Packing::float8, {&source, 1}, visible, Input(visible).data);
  EXPECT_EQ(visible, exact);
}

// Rounding to nearest would leave the second moment where it is, since it decays by 0.1% a step.
TEST_P(Float8, PackedMomentsDecayAtTheRightRate) {
  constexpr std::size_t count = 2048;
  std::vector<float> weights(count);
  std::vector<float> squares(count, 1);
  std::vector<std::byte> first(packed_bytes(Packing::first_moment, count));
  std::vector<std::byte> second = first;
  pack(Packing::second_moment, squares, second.data());
  const UpdateSettings settings{Rule::adam, 1e-3, 0, 0.9, 0.999, 1e-8};
  for (std::int64_t step = 1; step <= 700; ++step) {
    update_packed(settings, {weights, {}, 1, nullptr, nullptr, nullptr, nullptr, step},
                  {first.data(), second.data(), 0, 0}, 0, count);
  }
  const std::byte* source = second.data();
  unpack(Packing::second_moment, {&source, 1}, squares);
  EXPECT_NEAR(std::reduce(squares.begin(), squares.end()) / count, std::pow(0.999, 700), 0.01);
}

INSTANTIATE_TEST_SUITE_P(Targets, Float8, Float8::targets(), Float8::name);

}  // namespace
}  // namespace shoal::kernels
