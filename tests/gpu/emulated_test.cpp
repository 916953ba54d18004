// The GPU kernels' source, on the emulator, against the CPU's kernels.

#include <deque>

#include "emulator.h"
#include "kernels/fixture.h"
#include "kernels/float8/packing.h"
#include "kernels/float8/quantize.h"
#include "kernels/gpu/api.h"
#include "kernels/reference.h"

namespace shoal::testing {
namespace {

using gpu::emulator::Machine;
using reference::Bytes;

constexpr std::array types{DataType::bfloat16, DataType::float16, DataType::float32};
constexpr gpu::Queue queue{};
constexpr float infinity = std::numeric_limits<float>::infinity();

void put(Bytes& bytes, DataType type, std::size_t index, float value) {
  reference::visit_float(
      type, [&]<class Format>(Format) { reference::write(bytes, index, Format::encode(value)); });
}

// The CPU's copy of an array, and the device's between guards.
struct Twins {
  Twins(Bytes bytes, std::size_t offset) : expected(std::move(bytes)), device(expected, offset) {}
  [[nodiscard]] ::testing::AssertionResult agree() const { return device.holds(expected); }

  Bytes expected;
  GuardedBuffer device;
};

class Emulated : public ::testing::TestWithParam<Machine> {
 public:
  static auto machines() { return ::testing::Values(Machine{32, false}, Machine{64, true}); }
  static std::string name(const ::testing::TestParamInfo<Machine>& info) {
    return std::to_string(info.param.warp_threads);
  }

 protected:
  void SetUp() override { gpu::emulator::machine = GetParam(); }

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool toss() { return below(2) == 0; }

  // Of many magnitudes, with zeros of both signs.
  Bytes values(DataType type, std::size_t count) {
    Bytes bytes(count * size_of(type));
    for (std::size_t i = 0; i < count; ++i) {
      const float size = below(16) == 0 ? 0 : std::ldexp(1.0f, static_cast<int>(below(20)) - 16);
      put(bytes, type, i, std::uniform_real_distribution(-1.0f, 1.0f)(random_) * size);
    }
    return bytes;
  }

  // Aligned more often than not, so that several arrays often all are.
  std::size_t offset(std::size_t unit) { return below(6) == 0 ? unit * below(8) : 0; }

  Twins& twins(Bytes bytes, std::size_t unit) {
    return arrays_.emplace_back(std::move(bytes), offset(unit));
  }

  void expect_twins_agree() {
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      ASSERT_TRUE(arrays_[i].agree()) << "in array " << i;
    }
  }

  std::deque<Twins> arrays_;
  std::mt19937_64 random_{GetParam().warp_threads};
};

INSTANTIATE_TEST_SUITE_P(Warps, Emulated, Emulated::machines(), Emulated::name);

class Adam : public Emulated {
 protected:
  struct Parameter {
    gpu::AdamTensor on_device;
    kernels::UpdateArgs args;
    kernels::PackedMoments moments;
    Twins* weights;
  };

  void add(std::size_t count, DataType type, DataType gradient_type) {
    const bool has_master = type != DataType::float32;
    const std::size_t bytes = step_.moments_are_packed
                                  ? kernels::packed_bytes(kernels::Packing::first_moment, count)
                                  : count * sizeof(float);
    Bytes gradients = values(gradient_type, count);
    // Its square overflows.
    if (count > 300 && gradient_type != DataType::float16)
      put(gradients, gradient_type, 299, 1e30f);
    Twins& weights = twins(values(type, count), size_of(type));
    Twins& gradient = twins(std::move(gradients), size_of(gradient_type));
    Twins& master = twins(Bytes(has_master ? count * sizeof(float) : 0), sizeof(float));
    Twins& first = twins(Bytes(bytes), sizeof(float));
    Twins& second = twins(Bytes(bytes), sizeof(float));
    const std::int64_t step = below(8) == 0 ? 1000 : 0;
    const std::uint64_t seed = parameters_.size();
    const std::size_t first_element = below(3) * (std::size_t{1} << 31) + below(1000);
    parameters_.push_back({{{weights.device.data(), count, type},
                            {gradient.device.data(), count, gradient_type},
                            has_master ? master.device.data() : nullptr,
                            first.device.data(),
                            second.device.data(),
                            step,
                            seed,
                            first_element},
                           {{weights.expected.data(), count, type},
                            {gradient.expected.data(), count, gradient_type},
                            factor_,
                            has_master ? master.expected.data() : nullptr,
                            step_.moments_are_packed ? nullptr : first.expected.data(),
                            step_.moments_are_packed ? nullptr : second.expected.data(),
                            nullptr,
                            step},
                           {first.expected.data(), second.expected.data(), seed, first_element},
                           &weights});
  }

  void step() {
    std::vector<gpu::AdamTensor> tensors;
    for (Parameter& p : parameters_) {
      p.on_device.step = ++p.args.step;
      tensors.push_back(p.on_device);
      if (skip_ != 0) continue;
      step_.moments_are_packed
          ? kernels::update_packed(step_.settings, p.args, p.moments, 0, p.args.weights.count)
          : kernels::update(step_.settings, p.args);
    }
    gpu::adam(queue, step_, tensors);
    expect_twins_agree();
  }

  void edit_a_weight_of_each() {
    for (Parameter& p : parameters_) {
      if (p.args.weights.count == 0) continue;
      put(p.weights->expected, p.args.weights.type, below(p.args.weights.count), 0.5f);
      std::ranges::copy(p.weights->expected, p.weights->device.data());
    }
  }

  void start(bool is_packed) {
    parameters_.clear();
    arrays_.clear();
    step_ = {{.rule = kernels::Rule::adam,
              .learning_rate = 1e-2,
              .weight_decay = 0.1,
              .beta1 = 0.9,
              .beta2 = 0.95,
              .epsilon = 1e-8,
              .decoupled_decay = toss(),
              .maximize = toss()},
             is_packed,
             &factor_,
             &skip_};
  }

  double factor_ = 0.3;
  float skip_ = 0;
  gpu::AdamStep step_{};
  std::vector<Parameter> parameters_;
};

INSTANTIATE_TEST_SUITE_P(Warps, Adam, Emulated::machines(), Emulated::name);

TEST_P(Adam, GivesTheBitsOfTheCpu) {
  for (const bool is_packed : {false, true}) {
    for (const DataType type : types) {
      SCOPED_TRACE(::testing::Message() << name_of(type) << ", packed: " << is_packed);
      start(is_packed);
      for (const std::size_t count : {0, 1, 131, 257, 2048, 2049, 4096, 4096 + 255, 8192 + 2051}) {
        add(count, type, toss() ? type : DataType::float32);
      }
      ASSERT_NO_FATAL_FAILURE(step());
      edit_a_weight_of_each();
      ASSERT_NO_FATAL_FAILURE(step());
    }
  }
}

TEST_P(Adam, TakesMoreTensorsThanFitInALaunch) {
  start(false);
  for (int i = 0; i < 150; ++i) {
    const DataType type = i % 10 == 0 ? DataType::float32 : DataType::bfloat16;
    add(below(i % 40 == 0 ? 9000 : 20), type, type);
  }
  step();
}

TEST_P(Adam, ASkippedStepChangesNothing) {
  for (const bool is_packed : {false, true}) {
    start(is_packed);
    add(700, DataType::bfloat16, DataType::bfloat16);
    skip_ = 0;
    step();
    skip_ = 1;
    step();
  }
}

TEST_P(Adam, RefusesABadTensorBeforeItChangesAny) {
  start(false);
  add(10, DataType::bfloat16, DataType::bfloat16);
  add(10, DataType::bfloat16, DataType::float16);
  const std::array tensors{parameters_[0].on_device, parameters_[1].on_device};
  EXPECT_THROW(gpu::adam(queue, step_, tensors), std::invalid_argument);
  expect_twins_agree();
}

std::vector<double> measure(std::span<const Input> arrays) {
  Bytes room(gpu::room_to_measure(arrays), std::byte{0x55});
  std::vector<double> results(2 * arrays.size(), -1);
  gpu::measure(queue, arrays, room.data(), results.data());
  return results;
}

TEST_P(Emulated, MeasuresAsTheCpuDoesAtAnyAlignment) {
  std::vector<Input> aligned;
  std::vector<Input> shifted;
  for (std::size_t i = 0; i < 130; ++i) {
    const DataType type = types[i % types.size()];
    const std::size_t count = i < 3 ? gpu::measure_chunk + 8200 + i : i < 6 ? 8192 : below(40);
    const Bytes bytes = values(type, count);
    aligned.emplace_back(arrays_.emplace_back(bytes, 0).device.data(), count, type);
    shifted.emplace_back(arrays_.emplace_back(bytes, size_of(type)).device.data(), count, type);
  }
  const std::vector<double> results = measure(aligned);
  for (std::size_t i = 0; i < aligned.size(); ++i) {
    const kernels::Magnitude expected = kernels::measure(aligned[i]);
    ASSERT_NEAR(results[i], expected.squares, expected.squares * 1e-6) << i;
    ASSERT_EQ(results[aligned.size() + i], expected.largest) << i;
  }
  const std::vector<double> of_long_ones = measure(std::span(aligned).first(6));
  gpu::emulator::machine = {96 - GetParam().warp_threads, !GetParam().backwards};
  EXPECT_EQ(measure(std::span(shifted).first(6)), of_long_ones);
}

TEST_P(Emulated, MagnitudesAreFiniteUnlessAnElementIsNot) {
  std::vector<float> floats(5000);
  const std::array arrays{Input(floats)};
  floats.back() = -0x1p127f;
  EXPECT_EQ(measure(arrays), (std::vector{0x1p254, 0x1p127}));
  floats.back() = -infinity;
  EXPECT_EQ(measure(arrays), (std::vector<double>{infinity, infinity}));
  floats.front() = std::nanf("");
  for (const double result : measure(arrays)) EXPECT_TRUE(std::isnan(result));
}

class Casts : public Emulated {
 protected:
  enum class Kind : std::uint8_t { none, by_tensor, by_rows };

  struct Result {
    gpu::Cast cast;
    std::vector<float> expected_scales;
    std::vector<float> scales;
    std::vector<float> reciprocals;
  };

  // What the CPU makes of a dense matrix, and room for the device to do the same.
  Result expect(Kind kind, const Bytes& dense, std::size_t rows, float* amaxes) {
    if (kind == Kind::none) return {};
    const bool by_rows = kind == Kind::by_rows;
    const std::size_t count = matrix_.rows * matrix_.columns;
    const std::vector<float> blank(by_rows ? rows : 1, -1);
    Result result{{}, blank, blank, blank};
    Twins& codes = twins(Bytes(count, std::byte{0x55}), 1);
    kernels::quantize(
        {rows, count / rows, by_rows ? 1 : rows, count / rows},
        rule_.power_of_two ? kernels::ScaleRule::power_of_two : kernels::ScaleRule::amax,
        rule_.type, {dense.data(), count, matrix_.type}, {codes.expected.data(), count, rule_.type},
        result.expected_scales, [](std::size_t tasks, const auto& body) { body(0, tasks); });
    result.cast = {reinterpret_cast<std::uint8_t*>(codes.device.data()),
                   by_rows,
                   false,
                   amaxes,
                   result.scales.data(),
                   result.reciprocals.data()};
    return result;
  }

  static void check_scales(const Result& result) {
    const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    for (std::size_t i = 0; i < result.scales.size(); ++i) {
      ASSERT_PRED2(same, result.scales[i], result.expected_scales[i]) << "scale " << i;
      ASSERT_PRED2(same, result.reciprocals[i], 1 / result.expected_scales[i]) << "scale " << i;
    }
  }

  void check(std::size_t rows, std::size_t columns, Kind straight, Kind transposed,
             float special = 0) {
    const DataType type = types[below(types.size())];
    const std::size_t width = size_of(type);
    const std::size_t stride = columns + (below(4) == 0 ? below(3) * 4 + below(2) : 0);
    rule_ = {toss() ? DataType::float8_e4m3fn : DataType::float8_e5m2, toss()};
    SCOPED_TRACE(::testing::Message() << rows << " x " << columns << " of " << name_of(type)
                                      << " to " << name_of(rule_.type) << ", stride " << stride);
    Bytes dense = values(type, rows * columns);
    std::fill_n(&dense[below(rows) * columns * width], columns * width, std::byte{0});
    put(dense, type, below(rows * columns), special);
    // The gaps between rows are NaNs.
    Bytes strided(((rows - 1) * stride + columns) * width, std::byte{0xff});
    Bytes turned(dense.size());
    for (std::size_t i = 0; i < rows * columns; ++i) {
      const std::size_t row = i / columns;
      std::copy_n(&dense[i * width], width, &strided[(row * stride + i % columns) * width]);
      std::copy_n(&dense[i * width], width, &turned[(i % columns * rows + row) * width]);
    }
    arrays_.clear();
    matrix_ = {twins(strided, width).device.data(), type, rows, columns, stride};

    float of_tensor = infinity;
    std::vector<float> of_rows(rows, infinity);
    std::vector<float> of_columns(columns, infinity);
    const Result first =
        expect(straight, dense, rows, straight == Kind::by_rows ? of_rows.data() : &of_tensor);
    const Result second = expect(transposed, turned, columns,
                                 transposed == Kind::by_rows ? of_columns.data() : &of_tensor);
    gpu::cast(queue, matrix_, rule_, first.cast, second.cast);
    expect_twins_agree();
    check_scales(first);
    check_scales(second);
  }

  template <class Body>
  static void for_each_pair_of_kinds(const Body& body) {
    for (int pair = 1; pair < 9; ++pair) body(Kind(pair / 3), Kind(pair % 3));
  }

  gpu::Matrix matrix_{};
  gpu::CastRule rule_{};
};

INSTANTIATE_TEST_SUITE_P(Warps, Casts, Emulated::machines(), Emulated::name);

TEST_P(Casts, GiveTheBitsOfTheCpu) {
  using Shape = std::pair<std::size_t, std::size_t>;
  for (const Shape& shape : {Shape{1, 1}, {3, 259}, {129, 7}, {128, 128}, {144, 272}, {131, 133}}) {
    for_each_pair_of_kinds([&](Kind a, Kind b) { check(shape.first, shape.second, a, b); });
  }
}

TEST_P(Casts, TakeLongRowsInOnePass) {
  for (const std::size_t columns : {2047, 2048, 2056, 4096, 4104, 6152, 8195}) {
    check(3, columns, Kind::by_rows, Kind::none);
  }
}

TEST_P(Casts, InfinityAndNanSpoilOnlyWhatSharesTheirScale) {
  for (const float special : {-infinity, std::nanf("")}) {
    for_each_pair_of_kinds([&](Kind a, Kind b) { check(9, 130, a, b, special); });
  }
}

TEST(Emulator, NoticesABarrierThatSomeThreadsSkip) {
  const auto kernel = [] {
    if (gpu::emulator::thread_index.x < 64) gpu::emulator::barrier();
  };
  EXPECT_THROW(gpu::emulator::run_grid(1, 128, kernel), std::logic_error);
}

}  // namespace
}  // namespace shoal::testing
