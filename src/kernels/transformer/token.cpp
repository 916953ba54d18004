#include "kernels/transformer/token.h"

#include "kernels/simd/targets.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/transformer/token.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

#include "kernels/matmul/row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// Keeps NaN, and gives neither infinity nor a subnormal.
HWY_INLINE Floats exp_of(Floats x) {
  constexpr float limit = 60;
  const auto result = hn::Exp(FloatTag(), hn::Min(hn::Max(x, floats(-limit)), floats(limit)));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(hn::Lt(x, floats(-limit)), result));
}

template <class Visit>
HWY_INLINE void with_format(DataType type, const Visit& visit) {
  if (type == DataType::bfloat16) return visit(BFloat16());
  type == DataType::float16 ? visit(Float16()) : visit(Native<float>());
}

void convert(Input from, Output to) {
  with_format(from.type, [&]<class From>(From) HWY_ATTR {
    with_format(to.type, [&]<class To>(To) HWY_ATTR {
      for (std::size_t at = 0; at < from.count; at += lanes) {
        const Stretch stretch{at, std::min(lanes, from.count - at)};
        stretch.store<To>(stretch.load<From>(from.data), to.data);
      }
    });
  });
}

void blend(std::span<float> sum, float keep, const float* values, float factor) {
  for (std::size_t at = 0; at < sum.size(); at += lanes) {
    const std::size_t left = sum.size() - at;
    const auto kept = hn::Mul(load_up_to(&sum[at], left), floats(keep));
    store_up_to(hn::MulAdd(load_up_to(values + at, left), floats(factor), kept), &sum[at], left);
  }
}

void normalize(const float* values, std::span<const float> weight, const float* bias, float epsilon,
               float* out) {
  const std::size_t count = weight.size();
  float mean = 0;
  if (bias != nullptr) {
    auto sum = floats(0);
    for (std::size_t at = 0; at < count; at += lanes) {
      sum = hn::Add(sum, load_up_to(values + at, count - at));
    }
    mean = sum_of_lanes(sum) / static_cast<float>(count);
  }
  auto squares = floats(0);
  for (std::size_t at = 0; at < count; at += lanes) {
    const auto v = hn::Sub(load_up_to(values + at, count - at, mean), floats(mean));
    squares = hn::MulAdd(v, v, squares);
  }
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / static_cast<float>(count) + epsilon);
  for (std::size_t at = 0; at < count; at += lanes) {
    const std::size_t left = count - at;
    auto v = hn::Mul(hn::Sub(load_up_to(values + at, left), floats(mean)), floats(factor));
    v = hn::Mul(v, load_up_to(&weight[at], left));
    if (bias != nullptr) v = hn::Add(v, load_up_to(bias + at, left));
    store_up_to(v, out + at, left);
  }
}

void rotate(float* head, std::span<const float> cosines, const float* sines) {
  const std::size_t half = cosines.size();
  for (std::size_t at = 0; at < half; at += lanes) {
    const std::size_t left = half - at;
    const auto x = load_up_to(head + at, left);
    const auto y = load_up_to(head + half + at, left);
    const auto cosine = load_up_to(&cosines[at], left);
    const auto sine = load_up_to(sines + at, left);
    store_up_to(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), head + at, left);
    store_up_to(hn::MulAdd(x, sine, hn::Mul(y, cosine)), head + half + at, left);
  }
}

void activate(Activation function, std::span<float> values, const float* gates) {
  // (1 + tanh(u)) / 2 is the sigmoid of 2u, and this is 2 sqrt(2 / pi).
  constexpr float gelu_slope = 1.5957691216f;
  constexpr float gelu_cubic = 0.044715f;
  for (std::size_t at = 0; at < values.size(); at += lanes) {
    const std::size_t left = values.size() - at;
    auto v = load_up_to(&values[at], left);
    if (function == Activation::relu) {
      v = hn::IfThenZeroElse(hn::Lt(v, floats(0)), v);
    } else {
      auto slope = floats(1);
      if (function == Activation::gelu_tanh) {
        slope = hn::MulAdd(hn::Mul(v, v), floats(gelu_slope * gelu_cubic), floats(gelu_slope));
      }
      v = hn::Div(v, hn::Add(floats(1), exp_of(hn::Neg(hn::Mul(v, slope)))));
    }
    if (gates != nullptr) v = hn::Mul(v, load_up_to(gates + at, left));
    store_up_to(v, &values[at], left);
  }
}

Softmax exponentiate(std::span<float> scores, float scale) {
  constexpr float lowest = std::numeric_limits<float>::lowest();
  constexpr float hidden = -std::numeric_limits<float>::infinity();
  auto top = floats(lowest);
  for (std::size_t at = 0; at < scores.size(); at += lanes) {
    top = hn::Max(top, load_up_to(&scores[at], scores.size() - at, hidden));
  }
  const float largest = std::max(hn::GetLane(hn::MaxOfLanes(FloatTag(), top)) * scale, lowest);
  auto total = floats(0);
  for (std::size_t at = 0; at < scores.size(); at += lanes) {
    const std::size_t left = scores.size() - at;
    const auto scaled = hn::Mul(load_up_to(&scores[at], left, hidden), floats(scale));
    const auto v = exp_of(hn::Sub(scaled, floats(largest)));
    total = hn::Add(total, v);
    store_up_to(v, &scores[at], left);
  }
  return {largest, sum_of_lanes(total)};
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(convert);
HWY_EXPORT(blend);
HWY_EXPORT(normalize);
HWY_EXPORT(rotate);
HWY_EXPORT(activate);
HWY_EXPORT(exponentiate);

void convert(Input from, Output to) {
  HWY_DYNAMIC_DISPATCH(convert)(from, to);
}

void blend(std::span<float> sum, float keep, const float* values, float factor) {
  HWY_DYNAMIC_DISPATCH(blend)(sum, keep, values, factor);
}

void normalize(const float* values, std::span<const float> weight, const float* bias, float epsilon,
               float* out) {
  HWY_DYNAMIC_DISPATCH(normalize)(values, weight, bias, epsilon, out);
}

void rotate(float* head, std::span<const float> cosines, const float* sines) {
  HWY_DYNAMIC_DISPATCH(rotate)(head, cosines, sines);
}

void activate(Activation function, std::span<float> values, const float* gates) {
  HWY_DYNAMIC_DISPATCH(activate)(function, values, gates);
}

Softmax exponentiate(std::span<float> scores, float scale) {
  return HWY_DYNAMIC_DISPATCH(exponentiate)(scores, scale);
}

}  // namespace shoal::kernels
#endif
