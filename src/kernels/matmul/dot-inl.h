// The multiply-and-add instructions of matrix products. Each has
//
//   Operand, Sum       the tags of its vectors
//   add(sum, a, b)     adds to each lane the product of floats, or the two products of 16-bit pairs

#if defined(SHOAL_KERNELS_DOT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_DOT_INL_H
#undef SHOAL_KERNELS_DOT_INL_H
#else
#define SHOAL_KERNELS_DOT_INL_H
#endif

#include "kernels/matmul/row-inl.h"

// Two AVX-512 extensions double the rate of products. Highway 1.0 has no target with them, so they
// are written in assembly and looked for at run time.
#undef SHOAL_HAS_WIDE_DOTS
#define SHOAL_HAS_WIDE_DOTS (HWY_ARCH_X86_64 && HWY_TARGET <= HWY_AVX3)

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

template <class D>
HWY_INLINE hn::Vec<D> broadcast(D d, const std::byte* from) {
  hn::TFromD<D> lane;
  std::memcpy(&lane, from, sizeof lane);
  return hn::Set(d, lane);
}

HWY_INLINE Floats to_floats(Floats v) {
  return v;
}

HWY_INLINE Floats to_floats(Ints v) {
  return hn::ConvertTo(FloatTag(), v);
}

// Shifts both signed halves of each word.
template <int Bits>
HWY_INLINE Ints shift_halves_right(Ints v) {
#if HWY_TARGET == HWY_SCALAR
  const auto low = hn::ShiftRight<16 + Bits>(hn::ShiftLeft<16>(v));
  const auto low_half = ints(0xffff);
  return hn::Or(hn::AndNot(low_half, hn::ShiftRight<Bits>(v)), hn::And(low_half, low));
#else
  const hn::Repartition<std::int16_t, IntTag> halves;
  return hn::BitCast(IntTag(), hn::ShiftRight<Bits>(hn::BitCast(halves, v)));
#endif
}

struct FloatDot {
  using Operand = FloatTag;
  using Sum = FloatTag;

  static HWY_INLINE hn::Vec<Sum> add(hn::Vec<Sum> sum, hn::Vec<Operand> a, hn::Vec<Operand> b) {
    return hn::MulAdd(a, b, sum);
  }
};

struct Int16Dot {
  using Operand = IntTag;
  using Sum = IntTag;

  static HWY_INLINE hn::Vec<Sum> add(hn::Vec<Sum> sum, hn::Vec<Operand> a, hn::Vec<Operand> b) {
#if HWY_TARGET == HWY_SCALAR
    const auto product = [](std::int32_t x, std::int32_t y) {
      return static_cast<std::int16_t>(x) * static_cast<std::int16_t>(y);
    };
    return hn::Set(Sum(), sum.raw + product(a.raw, b.raw) + product(a.raw >> 16, b.raw >> 16));
#else
    const hn::Repartition<std::int16_t, IntTag> halves;
    auto rest = hn::Zero(Sum());
    const auto some = hn::ReorderWidenMulAccumulate(Sum(), hn::BitCast(halves, a),
                                                    hn::BitCast(halves, b), hn::Zero(Sum()), rest);
    return hn::Add(sum, hn::RearrangeToOddPlusEven(some, rest));
#endif
  }
};

#if SHOAL_HAS_WIDE_DOTS
struct BFloat16Dot {
  using Operand = IntTag;
  using Sum = FloatTag;

  static bool is_supported() { return __builtin_cpu_supports("avx512bf16"); }

  static HWY_INLINE hn::Vec<Sum> add(hn::Vec<Sum> sum, hn::Vec<Operand> a, hn::Vec<Operand> b) {
    auto raw = sum.raw;
    asm("vdpbf16ps %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    return {raw};
  }
};

struct FusedInt16Dot {
  using Operand = IntTag;
  using Sum = IntTag;

  static bool is_supported() { return __builtin_cpu_supports("avx512vnni"); }

  static HWY_INLINE hn::Vec<Sum> add(hn::Vec<Sum> sum, hn::Vec<Operand> a, hn::Vec<Operand> b) {
    auto raw = sum.raw;
    asm("vpdpwssd %2, %1, %0" : "+v"(raw) : "v"(a.raw), "v"(b.raw));
    return {raw};
  }
};
#else
struct BFloat16Dot {
  static bool is_supported() { return false; }
};
#endif

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
