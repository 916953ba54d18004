#include "kernels/matmul/product.h"

#include <cmath>
#include <limits>

#include "fixture.h"
#include "kernels/transformer/token.h"

namespace shoal::testing {
namespace {

using kernels::PackedMatrix;
using kernels::WeightType;

constexpr float infinity = std::numeric_limits<float>::infinity();

struct Precision {
  WeightType type;
  double weights;  // The largest error of a weight, over the largest weight.
  double inputs;   // And of an input.
};

constexpr Precision precisions[] = {{WeightType::float32, 0, 0},
                                    {WeightType::bfloat16, 0x1p-8, 0x1p-8},
                                    {WeightType::float16, 0x1p-11, 0},
                                    {WeightType::float8, 0x1p-4, 0x1p-8},
                                    {WeightType::int8, 1.01 / 254, 0x1p-15}};

struct Packed {
  Packed(WeightType type, std::size_t rows, std::size_t columns)
      : matrix(nullptr, type, rows, columns), memory(matrix.bytes()) {
    matrix.data = memory.data();
  }

  bool pack(const std::vector<float>& values, bool by_column = false) const {
    return kernels::pack(matrix,
                         {reinterpret_cast<const std::byte*>(values.data()), DataType::float32,
                          by_column ? 1 : matrix.columns, by_column ? matrix.rows : 1});
  }

  [[nodiscard]] std::vector<float> row(std::size_t index) const {
    std::vector<float> values(matrix.columns);
    kernels::read_row(matrix, index, values.data());
    return values;
  }

  [[nodiscard]] std::vector<float> times(const std::vector<float>& in, const float* bias) const {
    const std::size_t tokens = in.size() / matrix.columns;
    // Stale bytes that would be NaN if they were used.
    std::vector room(kernels::Inputs::bytes_for(tokens, matrix.columns), std::byte{0xff});
    const kernels::Inputs inputs{room.data(), matrix.type, tokens, matrix.columns};
    for (std::size_t token = 0; token < tokens; ++token) {
      kernels::prepare(inputs, token, &in[token * matrix.columns]);
    }
    std::vector<float> out(tokens * matrix.rows);
    kernels::multiply(matrix, inputs, bias, out.data(), matrix.rows);
    return out;
  }

  PackedMatrix matrix;
  std::vector<std::byte> memory;
};

class Products : public OnEveryTarget {
 protected:
  std::vector<float> uniform(std::size_t count, float limit = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = std::uniform_real_distribution(-limit, limit)(random_);
    return values;
  }

  void check(const Precision& precision, std::size_t rows, std::size_t columns,
             std::size_t tokens) {
    SCOPED_TRACE(::testing::Message() << "type " << static_cast<int>(precision.type) << ", " << rows
                                      << " x " << columns << ", " << tokens << " tokens");
    const bool by_column = below(2) == 0;
    const float size = std::ldexp(1.0F, static_cast<int>(below(20)) - 10);
    const std::vector<float> weights = uniform(rows * columns, size);
    const std::vector<float> in = uniform(tokens * columns, 1 / size);
    const std::vector<float> bias = uniform(rows);
    const Packed packed(precision.type, rows, columns);
    ASSERT_TRUE(packed.pack(weights, by_column));
    const std::vector<float> out = packed.times(in, bias.data());

    for (std::size_t row = 0; row < rows; ++row) {
      const std::vector<float> stored = packed.row(row);
      for (std::size_t column = 0; column < columns; ++column) {
        const float given = weights[by_column ? column * rows + row : row * columns + column];
        ASSERT_NEAR(stored[column], given, precision.weights * size);
      }
      for (std::size_t token = 0; token < tokens; ++token) {
        double sum = bias[row];
        for (std::size_t at = 0; at < columns; ++at) {
          sum += static_cast<double>(stored[at]) * in[token * columns + at];
        }
        ASSERT_NEAR(out[token * rows + row], sum, (precision.inputs + 1e-5) * std::sqrt(columns));
      }
    }
  }
};

TEST_P(Products, MatchAPlainLoopForAnyShape) {
  for (const Precision& precision : precisions) {
    for (std::size_t tokens = 1; tokens <= 26; ++tokens) {
      check(precision, 1 + below(70), 1 + below(100), tokens);
    }
    check(precision, 3, 4100, 61);  // Several passes.
  }
}

TEST_P(Products, RowsAndColumnsCanBeWrittenAlone) {
  for (const WeightType type : {WeightType::float32, WeightType::bfloat16, WeightType::float16}) {
    constexpr std::size_t size = 45;
    const std::vector<float> values = uniform(size * size);
    const Packed whole(type, size, size), turned(type, size, size);
    const Packed by_row(type, size, size), by_column(type, size, size);
    ASSERT_TRUE(whole.pack(values) && turned.pack(values, true));
    for (std::size_t index = 0; index < size; ++index) {
      kernels::write_row(by_row.matrix, index, &values[index * size]);
      kernels::write_column(by_column.matrix, index, &values[index * size]);
    }
    EXPECT_EQ(by_row.memory, whole.memory);
    EXPECT_EQ(by_column.memory, turned.memory);
  }
}

TEST_P(Products, ZerosStayZeroAndNanIsNotHidden) {
  for (const Precision& precision : precisions) {
    const Packed packed(precision.type, 2, 2);
    ASSERT_TRUE(packed.pack({0, 0, 1, 0}));
    const std::vector<float> out = packed.times({0, 0, 1, 1, std::nanf(""), 1}, nullptr);
    EXPECT_EQ(std::vector(out.begin(), out.begin() + 3), std::vector<float>(3));
    EXPECT_NEAR(out[3], 1, precision.weights);
    EXPECT_TRUE(std::isnan(out[5]));
    EXPECT_EQ(packed.pack({0, infinity, 1, 0}), kernels::weight_bytes(precision.type) > 1);
  }
}

TEST_P(Products, NormsMatchTheirFormulas) {
  for (const std::size_t count : {1, 7, 16, 53}) {
    const std::vector<float> values = uniform(count), weight = uniform(count);
    const std::vector<float> bias = uniform(count);
    for (const bool has_bias : {false, true}) {
      std::vector<float> out(count);
      kernels::normalize(values.data(), weight, has_bias ? bias.data() : nullptr, 0.1F, out.data());
      double mean = 0, variance = 0.1F;
      for (const float value : values) mean += has_bias ? value / static_cast<double>(count) : 0;
      for (const float value : values) variance += std::pow(value - mean, 2) / count;
      for (std::size_t at = 0; at < count; ++at) {
        const double scaled = (values[at] - mean) / std::sqrt(variance) * weight[at];
        EXPECT_NEAR(out[at], scaled + (has_bias ? bias[at] : 0), 1e-6);
      }
    }
  }
}

TEST_P(Products, ActivationsMatchTheirFormulas) {
  using kernels::Activation;
  std::vector<float> values = uniform(99, 8);
  values.insert(values.end(), {0, 1e4, -1e4, 100, -100});
  const std::vector<float> gates = uniform(values.size());
  for (const Activation function : {Activation::silu, Activation::gelu_tanh, Activation::relu}) {
    std::vector<float> out = values;
    kernels::activate(function, out, gates.data());
    for (std::size_t at = 0; at < out.size(); ++at) {
      const double x = values[at];
      double y = function == Activation::silu ? x / (1 + std::exp(-x)) : std::max(x, 0.0);
      if (function == Activation::gelu_tanh) {
        y = x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
      }
      EXPECT_NEAR(out[at], y * gates[at], 1e-6 * (1 + std::abs(y)));
    }
  }
}

TEST_P(Products, SoftmaxIgnoresHiddenScores) {
  std::vector<float> scores{-infinity, 1000, 998, -1e30F, -infinity};
  const kernels::Softmax softmax = kernels::exponentiate(scores, 0.5F);
  EXPECT_EQ(softmax.largest, 500);
  EXPECT_FLOAT_EQ(softmax.total, 1 + std::exp(-1.0F));
  EXPECT_EQ(scores[0] + scores[3] + scores[4], 0);
  scores.assign(19, -infinity);
  EXPECT_EQ(kernels::exponentiate(scores, 2).total, 0);
  scores = {1, std::nanf("")};
  EXPECT_TRUE(std::isnan(kernels::exponentiate(scores, 1).total));
}

INSTANTIATE_TEST_SUITE_P(, Products, OnEveryTarget::targets(), OnEveryTarget::name);

}  // namespace
}  // namespace shoal::testing
