#include "kernels/optim/update.h"

#include <cmath>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optim/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/simd/floats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

#define SHOAL_FORMULA HWY_INLINE
#include "kernels/optim/adam-inl.h"
#undef SHOAL_FORMULA

// A rule maps a weight and its gradient to the new weight. `at` is their byte offset in the state.

template <class Lane>
struct Unchanged {
  Unchanged(const UpdateSettings&, const UpdateArgs&) {}

  template <class D, class V>
  HWY_INLINE V operator()(D, V weight, V, std::size_t) const {
    return weight;
  }
};

template <class Lane>
struct Sgd {
  Sgd(const UpdateSettings& settings, const UpdateArgs& args)
      : rate(settings.learning_rate),
        decay(settings.weight_decay),
        momentum(settings.beta1),
        kept(args.step == 1 ? 0 : settings.beta1),
        added(args.step == 1 ? 1 : 1 - settings.dampening),
        nesterov(settings.nesterov),
        buffer(args.first_moment) {}

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, std::size_t at) const {
    if (decay != 0) gradient = gradient + weight * hn::Set(d, decay);
    if (momentum != 0) {
      const V velocity =
          load_bits(d, buffer + at) * hn::Set(d, kept) + gradient * hn::Set(d, added);
      store_bits(d, velocity, buffer + at);
      gradient = nesterov ? gradient + velocity * hn::Set(d, momentum) : velocity;
    }
    return weight - gradient * hn::Set(d, rate);
  }

  Lane rate, decay, momentum, kept, added;
  bool nesterov;
  std::byte* buffer;
};

template <class Lane>
struct Adam {
  Adam(const UpdateSettings& settings, const UpdateArgs& args)
      : formula(AdamFormula<Lane>::at(settings, args.step)),
        first(args.first_moment),
        second(args.second_moment),
        largest(settings.amsgrad ? args.largest_second_moment : nullptr) {}

  template <class D, class V>
  HWY_INLINE V operator()(D d, V weight, V gradient, std::size_t at) const {
    V mean = load_bits(d, first + at);
    V square = load_bits(d, second + at);
    formula.advance(d, weight, gradient, mean, square);
    store_bits(d, mean, first + at);
    store_bits(d, square, second + at);
    if (largest != nullptr) {
      square = hn::Max(square, load_bits(d, largest + at));
      store_bits(d, square, largest + at);
    }
    return formula.new_weight(d, weight, mean, square);
  }

  AdamFormula<Lane> formula;
  std::byte *first, *second, *largest;
};

template <class Format>
struct Update {
  using Lane = typename Format::Lane;
  static constexpr bool has_master = Format::size < sizeof(Lane);

  // Handles as many whole vectors as there are from element `at` on, and returns where it stopped.
  // The arguments are copies, which a store of bytes cannot change, so they stay in registers.
  template <class D, class Formula>
  static HWY_INLINE std::size_t vectors(D d, const Formula formula, const UpdateArgs args,
                                        Lane factor, std::size_t at) {
    const bool gradient_is_wide = args.gradient.type != args.weights.type;
    for (; args.weights.count - at >= hn::Lanes(d); at += hn::Lanes(d)) {
      const std::size_t narrow = at * Format::size;
      const std::size_t wide = at * sizeof(Lane);
      auto gradient = hn::Zero(d);
      if (args.gradient.data != nullptr) {
        gradient = has_master && gradient_is_wide ? load_bits(d, args.gradient.data + wide)
                                                  : Format::load(d, args.gradient.data + narrow);
      }
      auto weight = Format::load(d, args.weights.data + narrow);
      if constexpr (has_master) {
        const auto master = load_bits(d, args.master + wide);
        std::byte rounded[hn::MaxLanes(D()) * Format::size];
        Format::store(d, master, rounded);
        weight = hn::IfThenElse(hn::Eq(Format::load(d, rounded), weight), master, weight);
      }
      weight = formula(d, weight, gradient * hn::Set(d, factor), wide);
      if constexpr (has_master) store_bits(d, weight, args.master + wide);
      if constexpr (!std::is_same_v<Formula, Unchanged<Lane>>) {
        Format::store(d, weight, args.weights.data + narrow);
      }
    }
    return at;
  }

  template <class Formula>
  static HWY_NOINLINE void apply(const UpdateSettings& settings, const UpdateArgs& args) {
    const Formula formula(settings, args);
    const auto factor = static_cast<Lane>(args.gradient_factor * (settings.maximize ? -1 : 1));
    const std::size_t at = vectors(hn::ScalableTag<Lane>(), formula, args, factor, 0);
    vectors(hn::CappedTag<Lane, 1>(), formula, args, factor, at);
  }

  static void run(const UpdateSettings& settings, const UpdateArgs& args) {
    if (settings.rule == Rule::adam) return apply<Adam<Lane>>(settings, args);
    if (settings.rule == Rule::sgd) return apply<Sgd<Lane>>(settings, args);
    if constexpr (has_master) apply<Unchanged<Lane>>(settings, args);
  }
};

void update(const UpdateSettings& settings, const UpdateArgs& args) {
  run_for_float<Update>(args.weights.type, settings, args);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(update);

void update(const UpdateSettings& settings, const UpdateArgs& args) {
  HWY_DYNAMIC_DISPATCH(update)(settings, args);
}

}  // namespace shoal::kernels
#endif
