// Formats: how elements in memory become vector lanes, and back. Each format has
//
//   Lane               the type that arithmetic is done in
//   size               the bytes that an element takes in memory
//   load(d, from)      reads Lanes(d) elements
//   store(d, v, to)    writes Lanes(d) elements
//
// Addresses need no alignment. A partial tag touches only its own elements and gives the same bits
// as a full one, so a loop can finish with hn::CappedTag<Lane, 1>.
//
// Narrowing rounds to nearest even. Every NaN is stored as the positive quiet NaN, since the sign
// and payload that arithmetic leaves depend on the CPU and on how the compiler orders operands.

#if defined(SHOAL_KERNELS_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_LANES_INL_H
#undef SHOAL_KERNELS_LANES_INL_H
#else
#define SHOAL_KERNELS_LANES_INL_H
#endif

#include "kernels/simd/targets.h"

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Highway's typed loads and stores assume the alignment of a lane, so these two go through bytes.
template <class D>
HWY_INLINE hn::Vec<D> load_bits(D d, const std::byte* from) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    hn::TFromD<D> lane;
    std::memcpy(&lane, from, sizeof lane);
    return hn::Set(d, lane);
  } else {
    const hn::Repartition<std::uint8_t, D> bytes;
    return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const std::uint8_t*>(from)));
  }
}

template <class D>
HWY_INLINE void store_bits(D, hn::Vec<D> v, std::byte* to) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    const hn::TFromD<D> lane = hn::GetLane(v);
    std::memcpy(to, &lane, sizeof lane);
  } else {
    const hn::Repartition<std::uint8_t, D> bytes;
    hn::StoreU(hn::BitCast(bytes, v), bytes, reinterpret_cast<std::uint8_t*>(to));
  }
}

template <class D>
HWY_INLINE hn::Vec<D> with_canonical_nans(D d, hn::Vec<D> v) {
  const auto nan = hn::Set(d, std::numeric_limits<hn::TFromD<D>>::quiet_NaN());
  return hn::IfThenElse(hn::IsNaN(v), nan, v);
}

// Adds what makes dropping the low `Bits` bits round to nearest even.
template <int Bits, class D>
HWY_INLINE hn::Vec<D> round_at(D d, hn::Vec<D> v) {
  const auto odd = hn::And(hn::ShiftRight<Bits>(v), hn::Set(d, 1));
  return hn::Add(hn::Add(v, hn::Set(d, (1 << (Bits - 1)) - 1)), odd);
}

// A type that the CPU computes in directly.
template <class T>
struct Native {
  using Lane = T;
  static constexpr std::size_t size = sizeof(T);

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return load_bits(d, from);
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    if constexpr (std::is_floating_point_v<T>) v = with_canonical_nans(d, v);
    store_bits(d, v, to);
  }
};

// Any non-zero byte loads as 1.
struct Boolean : Native<std::uint8_t> {
  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return hn::Min(load_bits(d, from), hn::Set(d, 1));
  }
};

struct BFloat16 {
  using Lane = float;
  static constexpr std::size_t size = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    const auto bits = load_bits(hn::Rebind<std::uint16_t, D>(), from);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    const hn::Rebind<std::uint16_t, D> u16;
    const auto bits = hn::BitCast(hn::RebindToSigned<D>(), hn::ShiftRight<16>(rounded(d, v)));
    store_bits(u16, hn::DemoteTo(u16, bits), to);
  }

  // Twice the elements, dealt to two vectors in turn. This takes no shuffles, so it is quicker
  // wherever the order of the lanes does not matter.
  template <class D>
  static HWY_INLINE void load_dealt(D d, const std::byte* from, hn::Vec<D>& low, hn::Vec<D>& high) {
    const hn::RebindToUnsigned<D> u32;
    const auto pairs = load_bits(u32, from);
    low = hn::BitCast(d, hn::ShiftLeft<16>(pairs));
    high = hn::BitCast(d, hn::And(pairs, hn::Set(u32, high_half)));
  }

  template <class D>
  static HWY_INLINE void store_dealt(D d, hn::Vec<D> low, hn::Vec<D> high, std::byte* to) {
    const hn::RebindToUnsigned<D> u32;
    const auto high_bits = hn::And(rounded(d, high), hn::Set(u32, high_half));
    store_bits(u32, hn::Or(high_bits, hn::ShiftRight<16>(rounded(d, low))), to);
  }

 private:
  static constexpr std::uint32_t high_half = 0xffff0000;

  // The result is the high half of each lane. Highway's own DemoteTo truncates in some versions.
  template <class D>
  static HWY_INLINE hn::Vec<hn::RebindToUnsigned<D>> rounded(D d, hn::Vec<D> v) {
    const hn::RebindToUnsigned<D> u32;
    return round_at<16>(u32, hn::BitCast(u32, with_canonical_nans(d, v)));
  }
};

struct Float16 {
  using Lane = float;
  static constexpr std::size_t size = 2;

  template <class D>
  static HWY_INLINE hn::Vec<D> load(D d, const std::byte* from) {
    return widen(d, load_bits(hn::Rebind<std::uint16_t, D>(), from));
  }

  template <class D>
  static HWY_INLINE void store(D d, hn::Vec<D> v, std::byte* to) {
    store_bits(hn::Rebind<std::uint16_t, D>(), narrow(d, with_canonical_nans(d, v)), to);
  }

 private:
  template <class D>
  using Bits = hn::Vec<hn::Rebind<std::uint16_t, D>>;

#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, Bits<D> bits) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  }

  template <class D>
  static HWY_INLINE Bits<D> narrow(D, hn::Vec<D> v) {
    const hn::Rebind<hwy::float16_t, D> f16;
    return hn::BitCast(hn::Rebind<std::uint16_t, D>(), hn::DemoteTo(f16, v));
  }
#else
  // No instruction converts here, and Highway's emulation mishandles ties, infinity and NaN.
  static constexpr int dropped_bits = 23 - 10;
  static constexpr std::int32_t bias_difference = (127 - 15) << 23;
  static constexpr std::int32_t sign_bit = 0x8000;
  static constexpr std::int32_t smallest_normal = 0x0400;
  static constexpr std::int32_t infinity = 0x7c00;
  static constexpr std::int32_t quiet_nan = 0x7e00;

  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, Bits<D> narrow_bits) {
    const hn::RebindToSigned<D> i32;
    const auto bits = hn::PromoteTo(i32, narrow_bits);
    const auto sign = hn::And(bits, hn::Set(i32, sign_bit));
    const auto magnitude = hn::Xor(bits, sign);

    // Adding the difference a second time takes the top exponent, 31, to 255.
    const auto bias =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(i32, infinity)), hn::Set(i32, bias_difference),
                       hn::Set(i32, 2 * bias_difference));
    const auto normal = hn::Add(hn::ShiftLeft<dropped_bits>(magnitude), bias);
    const auto subnormal = hn::Mul(hn::ConvertTo(d, magnitude), hn::Set(d, 0x1p-24f));
    const auto wide = hn::IfThenElse(hn::Lt(magnitude, hn::Set(i32, smallest_normal)),
                                     hn::BitCast(i32, subnormal), normal);
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(sign)));
  }

  template <class D>
  static HWY_INLINE Bits<D> narrow(D d, hn::Vec<D> v) {
    const hn::RebindToSigned<D> i32;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(i32, v)), hn::Set(i32, sign_bit));
    const auto magnitude = hn::Abs(v);

    const auto rebiased = hn::Sub(hn::BitCast(i32, magnitude), hn::Set(i32, bias_difference));
    const auto normal = hn::Min(hn::ShiftRight<dropped_bits>(round_at<dropped_bits>(i32, rebiased)),
                                hn::Set(i32, infinity));
    // Floats just above 0.5 are 2^-24 apart, as float16's subnormals are, so the addition rounds.
    const auto half = hn::Set(d, 0.5f);
    const auto subnormal =
        hn::Sub(hn::BitCast(i32, hn::Add(magnitude, half)), hn::BitCast(i32, half));

    const auto is_subnormal = hn::RebindMask(i32, hn::Lt(magnitude, hn::Set(d, 0x1p-14f)));
    const auto number = hn::Or(hn::IfThenElse(is_subnormal, subnormal, normal), sign);
    const auto bits =
        hn::IfThenElse(hn::RebindMask(i32, hn::IsNaN(v)), hn::Set(i32, quiet_nan), number);
    return hn::DemoteTo(hn::Rebind<std::uint16_t, D>(), bits);
  }
#endif
};

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
