#include "kernels/optim/gradient.h"

#include <cmath>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optim/gradient.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

enum class Action : std::uint8_t { measure, assign, accumulate };

template <class Format>
struct Sweep {
  using Lane = typename Format::Lane;

  // Squares are summed in the lanes' own precision for this many elements, then in double.
  static constexpr std::size_t run_length = 2048;
  // In bytes. The processor's own prefetching stops at the end of each page.
  static constexpr std::size_t ahead = 4096;

  // Handles the elements from `first` to `last`, a multiple of `Vectors` vectors.
  template <Action What, std::size_t Vectors, class D>
  static HWY_INLINE Magnitude run_of(D d, std::byte* sum, Lane carry, const std::byte* values,
                                     std::size_t first, std::size_t last) {
    hn::Vec<D> squares[Vectors];
    for (auto& total : squares) total = hn::Zero(d);
    auto largest = hn::Zero(d);
    for (std::size_t at = first; at < last;) {
#pragma GCC unroll 4
      for (auto& total : squares) {
        if constexpr (What == Action::measure) hwy::Prefetch(values + at * Format::size + ahead);
        auto v = Format::load(d, values + at * Format::size);
        if constexpr (What == Action::accumulate) {
          v = hn::Add(hn::Mul(load_bits(d, sum + at * sizeof(Lane)), hn::Set(d, carry)), v);
        }
        if constexpr (What != Action::measure) store_bits(d, v, sum + at * sizeof(Lane));
        total = hn::Add(total, hn::Mul(v, v));
        largest = hn::Max(largest, hn::Abs(v));
        at += hn::Lanes(d);
      }
    }
    for (std::size_t i = 1; i < Vectors; ++i) squares[0] = hn::Add(squares[0], squares[i]);
    return {hn::GetLane(hn::SumOfLanes(d, squares[0])), hn::GetLane(hn::MaxOfLanes(d, largest))};
  }

  template <Action What>
  static Magnitude all_runs(std::byte* sum, Lane carry, Input values) {
    const hn::ScalableTag<Lane> full;
    const std::size_t whole = values.count - values.count % (4 * hn::Lanes(full));
    Magnitude magnitude;
    for (std::size_t at = 0; at < whole; at += run_length) {
      magnitude.add(
          run_of<What, 4>(full, sum, carry, values.data, at, HWY_MIN(at + run_length, whole)));
    }
    magnitude.add(
        run_of<What, 1>(hn::CappedTag<Lane, 1>(), sum, carry, values.data, whole, values.count));
    if (std::isinf(magnitude.squares) && std::isfinite(magnitude.largest)) {
      magnitude.squares = squares_in_double(What == Action::measure ? nullptr : sum, values);
    }
    return magnitude;
  }

  // Of `sum` if there is one. For finite values whose squares overflow the lanes.
  static double squares_in_double(const std::byte* sum, Input values) {
    const hn::CappedTag<Lane, 1> one;
    double squares = 0;
    for (std::size_t at = 0; at < values.count; ++at) {
      const double value =
          hn::GetLane(sum != nullptr ? load_bits(one, sum + at * sizeof(Lane))
                                     : Format::load(one, values.data + at * Format::size));
      squares += value * value;
    }
    return squares;
  }

  static Magnitude run(Action what, std::byte* sum, double carry, Input values) {
    if (what == Action::measure) return all_runs<Action::measure>(sum, 0, values);
    if (what == Action::assign) return all_runs<Action::assign>(sum, 0, values);
    return all_runs<Action::accumulate>(sum, static_cast<Lane>(carry), values);
  }
};

Magnitude measure(Input values) {
  return run_for_float<Sweep>(values.type, Action::measure, nullptr, 0, values);
}

Magnitude assign(Output sum, Input values) {
  return run_for_float<Sweep>(values.type, Action::assign, sum.data, 0, values);
}

Magnitude accumulate(Output sum, double carry, Input values) {
  return run_for_float<Sweep>(values.type, Action::accumulate, sum.data, carry, values);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(measure);
HWY_EXPORT(assign);
HWY_EXPORT(accumulate);

Magnitude measure(Input values) {
  return HWY_DYNAMIC_DISPATCH(measure)(values);
}

Magnitude assign(Output sum, Input values) {
  return HWY_DYNAMIC_DISPATCH(assign)(sum, values);
}

Magnitude accumulate(Output sum, double carry, Input values) {
  return HWY_DYNAMIC_DISPATCH(accumulate)(sum, carry, values);
}

}  // namespace shoal::kernels
#endif
