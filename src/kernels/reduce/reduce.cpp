#include "kernels/reduce/reduce.h"

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/reduce.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {
namespace {

// An operation computes finish(combine(...combine(prepare(x0), prepare(x1))..., prepare(xn))).
struct Operation {
  template <class D>
  HWY_INLINE hn::Vec<D> prepare(D, hn::Vec<D> v, std::size_t /*source*/) const {
    return v;
  }

  template <class D>
  HWY_INLINE hn::Vec<D> finish(D, hn::Vec<D> v) const {
    return v;
  }
};

struct Sum : Operation {
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return hn::Add(a, b);
  }
};

struct PremultipliedSum : Sum {
  template <class D>
  HWY_INLINE hn::Vec<D> prepare(D d, hn::Vec<D> v, std::size_t source) const {
    return hn::Mul(v, hn::Set(d, static_cast<hn::TFromD<D>>(factors[source])));
  }

  std::span<const double> factors;
};

template <class Lane>
struct Mean : Sum {
  explicit Mean(const ReduceArgs& args)
      : divisor(args.divisor != 0 ? static_cast<Lane>(args.divisor)
                                  : static_cast<Lane>(args.sources.size())),
        reciprocal(1 / divisor),
        reciprocal_is_exact(is_power_of_two(divisor)) {}

  // Its mantissa is empty.
  static bool is_power_of_two(double value) {
    return std::bit_cast<std::uint64_t>(value) << 12 == 0;
  }

  template <class D>
  HWY_INLINE hn::Vec<D> finish(D d, hn::Vec<D> v) const {
    if (reciprocal_is_exact) return hn::Mul(v, hn::Set(d, reciprocal));
    return hn::Div(v, hn::Set(d, divisor));
  }

  Lane divisor;
  Lane reciprocal;
  bool reciprocal_is_exact;
};

struct Product : Operation {
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    return hn::Mul(a, b);
  }
};

// CPUs differ in what their min and max instructions do with NaN and with zeros of both signs.
// Here NaN wins, and otherwise the earlier of two equal values.
template <ReduceOp Op>
struct Extreme : Operation {
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
      const auto beats = Op == ReduceOp::min ? hn::Lt(b, a) : hn::Lt(a, b);
      return hn::IfThenElse(hn::Or(beats, hn::IsNaN(b)), b, a);
    } else {
      return Op == ReduceOp::min ? hn::Min(a, b) : hn::Max(a, b);
    }
  }
};

template <ReduceOp Op>
struct Bitwise : Operation {
  template <class V>
  static HWY_INLINE V combine(V a, V b) {
    if constexpr (Op == ReduceOp::bit_and) return hn::And(a, b);
    if constexpr (Op == ReduceOp::bit_or) return hn::Or(a, b);
    return hn::Xor(a, b);
  }
};

// Vectors that are reduced side by side, with the elements in whatever order is quickest.
template <class Format, class D, std::size_t Vectors>
struct Block {
  static constexpr std::size_t stride = hn::MaxLanes(D()) * Format::size;
  static constexpr std::size_t bytes = Vectors * stride;
  static constexpr bool dealt = std::is_same_v<Format, BFloat16> && Vectors % 2 == 0;
  static constexpr std::size_t step = dealt ? 2 : 1;

  HWY_INLINE explicit Block(const std::byte* from) {
    // Left as a loop, this becomes a memcpy through the stack under GCC.
#pragma GCC unroll 4
    for (std::size_t i = 0; i < Vectors; i += step) {
      if constexpr (dealt) {
        Format::load_dealt(D(), from + i * stride, vectors[i], vectors[i + 1]);
      } else {
        vectors[i] = Format::load(D(), from + i * stride);
      }
    }
  }

  HWY_INLINE void store(std::byte* to) const {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < Vectors; i += step) {
      if constexpr (dealt) {
        Format::store_dealt(D(), vectors[i], vectors[i + 1], to + i * stride);
      } else {
        Format::store(D(), vectors[i], to + i * stride);
      }
    }
  }

  hn::Vec<D> vectors[Vectors];
};

// Reduces as many whole blocks as lie between the byte offsets `at` and `end`, and returns where it
// stopped. A block is read from all sources before any of it is stored, which is what lets a
// destination be a source.
template <class Format, std::size_t Vectors, class D, class Op>
HWY_INLINE std::size_t fold_blocks(D d, Op op, const ReduceArgs& args, std::size_t at,
                                   std::size_t end) {
  using Elements = Block<Format, D, Vectors>;
  // Copied because a store of bytes might change `args`, as far as the compiler knows.
  const auto sources = args.sources;
  const auto destinations = args.destinations;

  for (; end - at >= Elements::bytes; at += Elements::bytes) {
    Elements total(sources[0] + at);
    for (auto& v : total.vectors) v = op.prepare(d, v, 0);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      const Elements next(sources[source] + at);
      for (std::size_t i = 0; i < Vectors; ++i) {
        total.vectors[i] = Op::combine(total.vectors[i], op.prepare(d, next.vectors[i], source));
      }
    }
    for (auto& v : total.vectors) v = op.finish(d, v);
    for (std::byte* destination : destinations) total.store(destination + at);
  }
  return at;
}

std::size_t bytes_of(const ReduceArgs& args) {
  return args.count * size_of(args.type);
}

// Counts in bytes, so `Format` may be narrower than args.type: a part of a complex number, or a
// byte of an integer.
template <class Format, class Op>
HWY_NOINLINE void fold(Op op, const ReduceArgs& args) {
  const hn::ScalableTag<typename Format::Lane> full;
  const hn::CappedTag<typename Format::Lane, 1> single;
  const std::size_t end = bytes_of(args);
  std::size_t at = 0;
  if constexpr (hn::MaxLanes(full) > 1) {
    at = fold_blocks<Format, 4>(full, op, args, at, end);
    at = fold_blocks<Format, 1>(full, op, args, at, end);
  }
  fold_blocks<Format, 1>(single, op, args, at, end);
}

// For what vector instructions do not cover: integers accumulate in the scalar type `Wide`.
template <class T, class Wide, ReduceOp Op>
HWY_NOINLINE void fold_scalars(const ReduceArgs& args) {
  for (std::size_t at = 0; at < args.count * sizeof(T); at += sizeof(T)) {
    T value{};
    Wide total = Op == ReduceOp::product ? 1 : 0;
    for (const std::byte* source : args.sources) {
      std::memcpy(&value, source + at, sizeof value);
      total = Op == ReduceOp::product ? total * value : total + value;
    }
    if constexpr (Op == ReduceOp::avg) total /= static_cast<Wide>(args.sources.size());
    value = static_cast<T>(total);
    for (std::byte* destination : args.destinations) {
      std::memcpy(destination + at, &value, sizeof value);
    }
  }
}

template <class Format>
HWY_NOINLINE void multiply_complex(const ReduceArgs& args) {
  const hn::CappedTag<typename Format::Lane, 1> d;
  const std::size_t end = bytes_of(args);
  for (std::size_t at = 0; at < end; at += 2 * Format::size) {
    auto real = Format::load(d, args.sources[0] + at);
    auto imaginary = Format::load(d, args.sources[0] + at + Format::size);
    for (const std::byte* source : args.sources.subspan(1)) {
      const auto x = Format::load(d, source + at);
      const auto y = Format::load(d, source + at + Format::size);
      const auto next_real = hn::Sub(hn::Mul(real, x), hn::Mul(imaginary, y));
      imaginary = hn::Add(hn::Mul(real, y), hn::Mul(imaginary, x));
      real = next_real;
    }
    for (std::byte* destination : args.destinations) {
      Format::store(d, real, destination + at);
      Format::store(d, imaginary, destination + at + Format::size);
    }
  }
}

template <class Format>
void reduce_bits(ReduceOp op, const ReduceArgs& args) {
  if (op == ReduceOp::bit_and) return fold<Format>(Bitwise<ReduceOp::bit_and>(), args);
  if (op == ReduceOp::bit_or) return fold<Format>(Bitwise<ReduceOp::bit_or>(), args);
  fold<Format>(Bitwise<ReduceOp::bit_xor>(), args);
}

void reduce_booleans(const ReduceArgs& args) {
  switch (args.op) {
    case ReduceOp::sum:
    case ReduceOp::max:
      return reduce_bits<Boolean>(ReduceOp::bit_or, args);
    case ReduceOp::product:
    case ReduceOp::min:
      return reduce_bits<Boolean>(ReduceOp::bit_and, args);
    default:
      return reduce_bits<Boolean>(args.op, args);
  }
}

template <class T>
void reduce_integers(const ReduceArgs& args) {
  using Wrapping = std::make_unsigned_t<T>;
  using ExactSum = std::conditional_t<sizeof(T) == 8, __int128_t, std::int64_t>;
  switch (args.op) {
    case ReduceOp::sum:
      return fold<Native<Wrapping>>(Sum(), args);
    case ReduceOp::avg:
      return fold_scalars<T, ExactSum, ReduceOp::avg>(args);
    case ReduceOp::product:
      return fold_scalars<Wrapping, std::uint64_t, ReduceOp::product>(args);
    case ReduceOp::min:
      return fold<Native<T>>(Extreme<ReduceOp::min>(), args);
    case ReduceOp::max:
      return fold<Native<T>>(Extreme<ReduceOp::max>(), args);
    default:
      return reduce_bits<Native<std::uint8_t>>(args.op, args);
  }
}

template <class Format>
void reduce_reals(const ReduceArgs& args) {
  switch (args.op) {
    case ReduceOp::avg:
      return fold<Format>(Mean<typename Format::Lane>(args), args);
    case ReduceOp::premul_sum:
      return fold<Format>(PremultipliedSum{{}, args.factors}, args);
    case ReduceOp::product:
      return fold<Format>(Product(), args);
    case ReduceOp::min:
      return fold<Format>(Extreme<ReduceOp::min>(), args);
    case ReduceOp::max:
      return fold<Format>(Extreme<ReduceOp::max>(), args);
    default:
      return fold<Format>(Sum(), args);
  }
}

template <class Format>
void reduce_complex(const ReduceArgs& args) {
  if (args.op == ReduceOp::product) return multiply_complex<Format>(args);
  reduce_reals<Format>(args);
}

void reduce(const ReduceArgs& args) {
  switch (args.type) {
    case DataType::boolean:
      return reduce_booleans(args);
    case DataType::uint8:
      return reduce_integers<std::uint8_t>(args);
    case DataType::int8:
      return reduce_integers<std::int8_t>(args);
    case DataType::uint16:
      return reduce_integers<std::uint16_t>(args);
    case DataType::int16:
      return reduce_integers<std::int16_t>(args);
    case DataType::uint32:
      return reduce_integers<std::uint32_t>(args);
    case DataType::int32:
      return reduce_integers<std::int32_t>(args);
    case DataType::uint64:
      return reduce_integers<std::uint64_t>(args);
    case DataType::int64:
      return reduce_integers<std::int64_t>(args);
    case DataType::float16:
      return reduce_reals<Float16>(args);
    case DataType::bfloat16:
      return reduce_reals<BFloat16>(args);
    case DataType::float32:
      return reduce_reals<Native<float>>(args);
    case DataType::float64:
      return reduce_reals<Native<double>>(args);
    case DataType::complex32:
      return reduce_complex<Float16>(args);
    case DataType::complex64:
      return reduce_complex<Native<float>>(args);
    case DataType::complex128:
      return reduce_complex<Native<double>>(args);
    default:
      HWY_ABORT("shoal: no reduction is defined for data type %d", static_cast<int>(args.type));
  }
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(reduce);

void reduce(const ReduceArgs& args) {
  HWY_DYNAMIC_DISPATCH(reduce)(args);
}

}  // namespace shoal::kernels
#endif
