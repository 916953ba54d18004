#include "kernels/optim/update.h"

#include "kernels/fixture.h"
#include "kernels/optim/gradient.h"
#include "kernels/reference.h"

namespace shoal::testing {
namespace {

using kernels::Rule;
using reference::Bytes;
using Values = std::vector<double>;

constexpr std::array float_types{DataType::float16, DataType::bfloat16, DataType::float32,
                                 DataType::float64};

Bytes encode(DataType type, const Values& values) {
  Bytes bytes(values.size() * size_of(type));
  reference::visit_float(type, [&]<class Format>(Format) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      reference::write(bytes, i, Format::encode(static_cast<typename Format::Value>(values[i])));
    }
  });
  return bytes;
}

Values decode(DataType type, const Bytes& bytes) {
  Values values(bytes.size() / size_of(type));
  reference::visit_float(type, [&]<class Format>(Format) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = Format::decode(reference::read<typename Format::Bits>(bytes, i));
    }
  });
  return values;
}

// One element, as torch.optim's documentation gives the algorithms.
struct PlainElement {
  void update(const kernels::UpdateSettings& s, double gradient, int step) {
    if (s.maximize) gradient = -gradient;
    if (s.decoupled_decay) {
      weight -= s.learning_rate * s.weight_decay * weight;
    } else {
      gradient += s.weight_decay * weight;
    }
    if (s.rule == Rule::sgd) {
      first = step == 1 ? gradient : s.beta1 * first + (1 - s.dampening) * gradient;
      if (s.beta1 != 0) gradient = s.nesterov ? gradient + s.beta1 * first : first;
      weight -= s.learning_rate * gradient;
      return;
    }
    first = s.beta1 * first + (1 - s.beta1) * gradient;
    second = s.beta2 * second + (1 - s.beta2) * gradient * gradient;
    largest = s.amsgrad ? std::max(largest, second) : second;
    weight -= s.learning_rate * first / (1 - std::pow(s.beta1, step)) /
              (std::sqrt(largest / (1 - std::pow(s.beta2, step))) + s.epsilon);
  }

  double weight = 0, first = 0, second = 0, largest = 0;
};

class Training : public OnEveryTarget {
 protected:
  Values random_values(DataType type, std::size_t count) {
    Values values(count);
    for (double& value : values) value = std::normal_distribution()(random_);
    return decode(type, encode(type, values));
  }

  kernels::UpdateSettings random_settings() {
    const bool adam = below(2) == 0;
    return {adam ? Rule::adam : Rule::sgd,
            0.01,
            0.1 * static_cast<double>(below(2)),
            0.9 * static_cast<double>(below(3) != 0),
            0.95,
            1e-3,
            0.1,
            adam && below(2) == 0,
            below(2) == 0,
            below(2) == 0,
            below(2) == 0};
  }
};

TEST_P(Training, UpdatesFollowThePlainFormulas) {
  for (int trial = 0; trial < 200; ++trial) {
    const DataType type = float_types[below(4)];
    const DataType wide = kernels::wide_type_for(type);
    const DataType gradient_type = below(2) == 0 ? type : wide;
    const std::size_t count = below(70);
    const kernels::UpdateSettings settings = random_settings();
    const Values start = random_values(type, count);
    std::vector<PlainElement> plain;
    for (const double weight : start) plain.push_back({weight});
    Bytes weights = encode(type, start);
    std::array<Bytes, 4> state;
    state.fill(Bytes(count * size_of(wide)));

    for (int step = 1; step <= 4; ++step) {
      const Values gradient = step == 3 ? Values(count) : random_values(gradient_type, count);
      const Bytes stored = encode(gradient_type, gradient);
      kernels::update(settings, {{weights.data(), count, type},
                                 {step == 3 ? nullptr : stored.data(), count, gradient_type},
                                 0.5,
                                 state[0].data(),
                                 state[1].data(),
                                 state[2].data(),
                                 state[3].data(),
                                 step});
      for (std::size_t i = 0; i < count; ++i) plain[i].update(settings, 0.5 * gradient[i], step);
    }
    const Values exact = decode(wide, type == wide ? weights : state[0]);
    EXPECT_EQ(weights, encode(type, exact)) << "trial " << trial;
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_NEAR(exact[i], plain[i].weight, wide == DataType::float64 ? 1e-14 : 2e-6) << trial;
    }
  }
}

TEST_P(Training, MastersFollowEditedWeightsAndKeepTheirPrecisionOtherwise) {
  const Values before(21, 1.001);
  Values weights(21, 1);
  weights[3] = weights[20] = 2;
  Bytes stored = encode(DataType::bfloat16, weights);
  Bytes masters = encode(DataType::float32, before);
  kernels::update({}, {{stored.data(), 21, DataType::bfloat16},
                       {},
                       1,
                       masters.data(),
                       nullptr,
                       nullptr,
                       nullptr,
                       1});
  Values expected = before;
  expected[3] = expected[20] = 2;
  EXPECT_EQ(masters, encode(DataType::float32, expected));
  EXPECT_EQ(stored, encode(DataType::bfloat16, weights));
}

TEST_P(Training, SumsAreExactAndMeasured) {
  for (int trial = 0; trial < 100; ++trial) {
    const DataType type = float_types[below(4)];
    const DataType wide = kernels::wide_type_for(type);
    const std::size_t count = below(trial % 2 == 0 ? 5000 : 50);
    Values values = random_values(type, count);
    const Bytes stored = encode(type, values);
    const Input input(stored.data(), count, type);
    Bytes sum(count * size_of(wide));
    const kernels::Magnitude assigned = kernels::assign({sum.data(), count, wide}, input);
    const kernels::Magnitude doubled = kernels::accumulate({sum.data(), count, wide}, 1, input);

    kernels::Magnitude expected;
    for (double& value : values) {
      expected.add({value * value, std::abs(value)});
      value *= 2;
    }
    EXPECT_EQ(sum, encode(wide, values));
    EXPECT_NEAR(assigned.squares, expected.squares, 1e-6 * expected.squares);
    EXPECT_EQ(kernels::measure(input).squares, assigned.squares);
    EXPECT_EQ(doubled.squares, 4 * assigned.squares);
    EXPECT_EQ(doubled.largest, 2 * expected.largest);
  }
}

TEST_P(Training, ANonFiniteValueAnywhereIsNoticed) {
  for (const DataType type : float_types) {
    for (std::size_t position = 0; position < 70; ++position) {
      Values values(70, 1);
      values[position] = position % 2 == 0 ? -HUGE_VAL : std::nan("");
      const Bytes stored = encode(type, values);
      EXPECT_FALSE(std::isfinite(kernels::measure({stored.data(), 70, type}).squares));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, Training, Training::targets(), Training::name);

}  // namespace
}  // namespace shoal::testing
