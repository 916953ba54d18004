// The formulas of float8.h on vectors, with a code in each 32-bit lane, and the loops around them.

#if defined(SHOAL_KERNELS_FLOAT8_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_FLOAT8_INL_H
#undef SHOAL_KERNELS_FLOAT8_INL_H
#else
#define SHOAL_KERNELS_FLOAT8_INL_H
#endif

#include "kernels/float8/float8.h"
#include "kernels/simd/lanes-inl.h"
#include "shoal/data_type.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;

inline constexpr std::size_t lanes = hn::MaxLanes(FloatTag());

HWY_INLINE Floats floats(float value) {
  return hn::Set(FloatTag(), value);
}

HWY_INLINE Ints ints(std::int32_t value) {
  return hn::Set(IntTag(), value);
}

HWY_INLINE Floats as_floats(Ints bits) {
  return hn::BitCast(FloatTag(), bits);
}

HWY_INLINE Ints as_ints(Floats values) {
  return hn::BitCast(IntTag(), values);
}

HWY_INLINE Ints magnitude_bits(Floats values) {
  return hn::And(as_ints(values), ints(float8::magnitude_mask));
}

// Of magnitude_bits().
HWY_INLINE float largest_lane(Ints magnitudes) {
  return float8::float_of(hn::GetLane(hn::MaxOfLanes(IntTag(), magnitudes)));
}

// Gives infinity and NaN the largest code.
template <bool Dithered = false>
HWY_INLINE Ints encode_finite(float8::Format format, Floats values, Floats dither = floats(0)) {
  const Ints clamped = hn::Min(magnitude_bits(values), as_ints(floats(format.largest)));
  const Ints least = ints(float8::power_bits(1 - format.bias));
  const Ints power = hn::Max(hn::And(clamped, ints(float8::infinity_bits)), least);
  const Ints rounder = power + ints(float8::rounder_offset(format));
  Floats magnitude = as_floats(clamped);
  if constexpr (Dithered) {
    magnitude = magnitude + dither * as_floats(power - ints(format.mantissa_bits << 23));
  }
  const Ints spacings = as_ints(magnitude + as_floats(rounder)) - rounder;
  const Ints code = spacings + hn::ShiftRightSame(power - least, 23 - format.mantissa_bits);
  const Ints sign = hn::And(hn::ShiftRight<24>(as_ints(values)), ints(format.sign_bit));
  return hn::IfThenElseZero(code > ints(format.has_negative_zero ? -1 : 0), hn::Or(code, sign));
}

HWY_INLINE Ints encode(float8::Format format, Floats values) {
  const bool has_infinity = format.infinity_code != float8::no_code;
  const Ints magnitude = magnitude_bits(values);
  const Ints code = encode_finite(format, values);
  if (hn::AllTrue(IntTag(), magnitude < ints(float8::infinity_bits))) return code;
  // The code of infinity comes after the largest.
  const Ints unless_nan =
      hn::IfThenElse(magnitude == ints(float8::infinity_bits), code + ints(1), code);
  return hn::IfThenElse(magnitude > ints(float8::infinity_bits - (has_infinity ? 0 : 1)),
                        ints(format.nan_code), unless_nan);
}

HWY_INLINE Floats decode_finite(float8::Format format, Ints codes) {
  const Ints sign = hn::And(codes, ints(format.sign_bit));
  const Floats normal = as_floats(hn::ShiftLeftSame(codes - sign, 23 - format.mantissa_bits) +
                                  ints(float8::power_bits(-format.bias)));
  // This is the smaller of the two exactly where the code is subnormal.
  const Floats subnormal = normal + normal - as_floats(ints(float8::power_bits(1 - format.bias)));
  return hn::Or(hn::Min(normal, subnormal), as_floats(hn::ShiftLeft<24>(sign)));
}

HWY_INLINE Floats decode(float8::Format format, Ints codes) {
  const Ints magnitude = hn::AndNot(ints(format.sign_bit), codes);
  const Ints infinity = hn::Or(hn::ShiftLeft<24>(codes - magnitude), ints(float8::infinity_bits));
  const auto is_nan = hn::Or(magnitude > ints(format.largest_code), codes == ints(format.nan_code));
  const Ints unless_infinite =
      hn::IfThenElse(is_nan, ints(float8::nan_bits), as_ints(decode_finite(format, codes)));
  return as_floats(
      hn::IfThenElse(magnitude == ints(format.infinity_code), infinity, unless_infinite));
}

// For the elements from `element` on.
HWY_INLINE Floats dithers(std::uint32_t seed, std::uint32_t element) {
  const hn::RebindToUnsigned<FloatTag> u32;
  const auto factor = [&](int i) { return hn::Set(u32, float8::hash_factor(i)); };
  auto hash = hn::Iota(u32, 0) * factor(0) + hn::Set(u32, element * float8::hash_factor(0) + seed);
  hash = hn::Xor(hash, hn::ShiftRight<16>(hash)) * factor(1);
  hash = hn::Xor(hash, hn::ShiftRight<13>(hash)) * factor(2);
  const Floats high = hn::ConvertTo(FloatTag(), hn::BitCast(IntTag(), hn::ShiftRight<16>(hash)));
  return high * floats(0x1p-16f) + floats(0x1p-17f - 0.5f);
}

// A format in the sense of lanes-inl.h.
struct Codes {
  using Lane = std::int32_t;
  static constexpr std::size_t size = 1;

  static HWY_INLINE Ints load(IntTag d, const std::byte* from) {
    return hn::PromoteTo(d, load_bits(hn::Rebind<std::uint8_t, IntTag>(), from));
  }

  static HWY_INLINE void store(IntTag, Ints codes, std::byte* to) {
    const hn::Rebind<std::uint8_t, IntTag> u8;
    store_bits(u8, hn::DemoteTo(u8, codes), to);
  }
};

// The `count` elements of an array from `at` on, which are at most a vector. Other lanes are zeros.
struct Stretch {
  template <class Format>
  HWY_INLINE auto load(const void* array) const {
    const hn::ScalableTag<typename Format::Lane> d;
    const std::byte* from = static_cast<const std::byte*>(array) + at * Format::size;
    if (count == lanes) return Format::load(d, from);
    std::byte padded[lanes * Format::size] = {};
    std::memcpy(padded, from, count * Format::size);
    return Format::load(d, padded);
  }

  template <class Format, class V>
  HWY_INLINE void store(V values, void* array) const {
    const hn::ScalableTag<typename Format::Lane> d;
    std::byte* to = static_cast<std::byte*>(array) + at * Format::size;
    if (count == lanes) return Format::store(d, values, to);
    std::byte padded[lanes * Format::size];
    Format::store(d, values, padded);
    std::memcpy(to, padded, count * Format::size);
  }

  std::size_t at;
  std::size_t count;
};

// `body` should hold copies of what it reads: a store of bytes could change anything else.
template <class Body>
HWY_INLINE void for_each_stretch(std::size_t count, const Body& body) {
  std::size_t at = 0;
  for (; count - at >= lanes; at += lanes) body(Stretch{at, lanes});
  if (at != count) body(Stretch{at, (count - at) % lanes});
}

// Calls `body` with a value of the format of `type`: float32, bfloat16 or float16.
template <class Body>
HWY_INLINE void with_format(DataType type, const Body& body) {
  if (type == DataType::float16) return body(Float16());
  if (type == DataType::bfloat16) return body(BFloat16());
  body(Native<float>());
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
