// Adam's arithmetic, for the CPU's vectors and the GPU's threads alike.
//
// It is included inside a namespace, once for each instruction set, so it has no guard and includes
// nothing. That namespace provides hn::Set and hn::Sqrt, and SHOAL_FORMULA, a function's
// qualifiers.

template <class Lane>
struct AdamFormula {
  // `step` counts this one.
  static AdamFormula at(const UpdateSettings& s, std::int64_t step) {
    return {static_cast<Lane>(s.decoupled_decay ? 1 - s.learning_rate * s.weight_decay : 1),
            static_cast<Lane>(s.decoupled_decay ? 0 : s.weight_decay),
            static_cast<Lane>(1 - s.beta1),
            static_cast<Lane>(s.beta2),
            static_cast<Lane>(1 - s.beta2),
            static_cast<Lane>(s.epsilon),
            static_cast<Lane>(s.learning_rate / (1 - std::pow(s.beta1, step))),
            static_cast<Lane>(1 / std::sqrt(1 - std::pow(s.beta2, step)))};
  }

  template <class D, class V>
  SHOAL_FORMULA void advance(D d, V weight, V gradient, V& mean, V& square) const {
    if (decay != 0) gradient = gradient + weight * hn::Set(d, decay);
    mean = mean + (gradient - mean) * hn::Set(d, added1);
    square = square * hn::Set(d, beta2) + gradient * hn::Set(d, added2) * gradient;
  }

  template <class D, class V>
  SHOAL_FORMULA V new_weight(D d, V weight, V mean, V square) const {
    const V denominator = hn::Sqrt(square) * hn::Set(d, correction2) + hn::Set(d, epsilon);
    return weight * hn::Set(d, shrink) - mean * hn::Set(d, step_size) / denominator;
  }

  Lane shrink, decay, added1, beta2, added2, epsilon, step_size, correction2;
};
