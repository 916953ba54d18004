// The 8-bit floats and their scales, one number at a time. This header defines the arithmetic: the
// vector code is tested against it, and it uses nothing that device code lacks.

#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define SHOAL_HOST_DEVICE __host__ __device__
#else
#define SHOAL_HOST_DEVICE
#endif

namespace shoal::float8 {

inline constexpr std::int32_t no_code = -1;

struct Format {
  int mantissa_bits;
  int bias;
  float largest;
  std::int32_t largest_code;
  std::int32_t infinity_code;
  std::int32_t nan_code;
  std::int32_t sign_bit;
  bool has_negative_zero;
};

inline constexpr Format e4m3fn{3, 7, 448, 0x7e, no_code, 0x7f, 0x80, true};
inline constexpr Format e5m2{2, 15, 57344, 0x7b, 0x7c, 0x7f, 0x80, true};
inline constexpr Format e4m3fnuz{3, 8, 240, 0x7f, no_code, 0x80, 0x80, false};
inline constexpr Format e5m2fnuz{2, 16, 57344, 0x7f, no_code, 0x80, 0x80, false};
// For squares, which have no sign and twice the range. Every code is finite.
inline constexpr Format unsigned_e5m3{3, 15, 122880, 0xff, no_code, no_code, 0, false};

// Of float32. As integers, magnitudes sort in their own order, with NaN above infinity.
inline constexpr std::int32_t magnitude_mask = 0x7fffffff;
inline constexpr std::int32_t infinity_bits = 0x7f800000;
inline constexpr std::int32_t nan_bits = 0x7fc00000;

SHOAL_HOST_DEVICE inline std::int32_t bits_of(float value) {
  std::int32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

SHOAL_HOST_DEVICE inline float float_of(std::int32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

SHOAL_HOST_DEVICE constexpr std::int32_t power_bits(int exponent) {
  return (127 + exponent) << 23;
}

// Adding this to a power of two's bits gives a float whose neighbours are as far apart as the
// format's are from that power on. So adding a number to that float rounds it.
SHOAL_HOST_DEVICE constexpr std::int32_t rounder_offset(Format format) {
  return ((23 - format.mantissa_bits) << 23) + (1 << 22);
}

// Rounds to nearest even, and saturates. With `dither` uniform between -0.5 and 0.5, the rounding
// is stochastic and unbiased.
SHOAL_HOST_DEVICE inline std::uint8_t encode_finite(Format format, float value, float dither) {
  const std::int32_t sign = bits_of(value) < 0 ? format.sign_bit : 0;
  const float magnitude = fminf(fabsf(value), format.largest);
  const std::int32_t least = power_bits(1 - format.bias);
  const std::int32_t power = bits_of(fmaxf(magnitude, float_of(least))) & infinity_bits;
  const float spacing = float_of(power - (format.mantissa_bits << 23));
  const std::int32_t rounder = power + rounder_offset(format);
  const std::int32_t spacings = bits_of(magnitude + dither * spacing + float_of(rounder)) - rounder;
  const std::int32_t code = spacings + ((power - least) >> (23 - format.mantissa_bits));
  return code != 0 || format.has_negative_zero ? code | sign : 0;
}

// Infinity becomes NaN in a format that has none.
SHOAL_HOST_DEVICE inline std::uint8_t encode(Format format, float value, float dither = 0) {
  const std::int32_t sign = bits_of(value) < 0 ? format.sign_bit : 0;
  const std::int32_t bits = bits_of(value) & magnitude_mask;
  if (bits == infinity_bits && format.infinity_code != no_code) return format.infinity_code | sign;
  return bits >= infinity_bits ? format.nan_code : encode_finite(format, value, dither);
}

SHOAL_HOST_DEVICE inline float decode_finite(Format format, std::uint8_t code) {
  const std::int32_t magnitude = code & ~format.sign_bit;
  const float normal =
      float_of((magnitude << (23 - format.mantissa_bits)) + power_bits(-format.bias));
  // The second is the smaller exactly where the code is subnormal.
  const float value = fminf(normal, 2 * normal - float_of(power_bits(1 - format.bias)));
  return magnitude == code ? value : -value;
}

SHOAL_HOST_DEVICE inline float decode(Format format, std::uint8_t code) {
  const std::int32_t magnitude = code & ~format.sign_bit;
  const float infinity = float_of(infinity_bits);
  if (magnitude == format.infinity_code) return magnitude == code ? infinity : -infinity;
  const bool is_nan = magnitude > format.largest_code || code == format.nan_code;
  return is_nan ? float_of(nan_bits) : decode_finite(format, code);
}

// The functions below take `amax`, the largest magnitude among the values that share a scale.

// What the values are multiplied by, as torchao computes it. NaN gives NaN and infinity gives 0,
// so that dividing by it gives NaN.
SHOAL_HOST_DEVICE inline float scale_for(Format format, float amax) {
  if (bits_of(amax) > infinity_bits) return float_of(nan_bits);
  return amax < 1e-12 ? static_cast<float>(format.largest / 1e-12) : format.largest / amax;
}

// torchao's rounding. Its logarithm is inexact, so a scale just under a power of two goes up.
SHOAL_HOST_DEVICE inline float power_of_two_for(float scale) {
  return exp2f(floorf(log2f(scale)));
}

// OCP's MX scale: a code stands for 2^(code - 127), which the values are divided by.
SHOAL_HOST_DEVICE inline std::uint8_t e8m0_for(Format format, float amax) {
  if (bits_of(amax) >= infinity_bits) return 0xff;
  const int code = (bits_of(amax) >> 23) - ((bits_of(format.largest) >> 23) - 127);
  return code < 0 ? 0 : code;
}

// What the values are multiplied by.
SHOAL_HOST_DEVICE inline float scale_of_e8m0(std::uint8_t code) {
  return code == 0xff   ? float_of(nan_bits)
         : code == 0xfe ? 0x1p-127f
                        : float_of((254 - code) << 23);
}

// What a packed block's codes are multiplied by. No code then decodes to a subnormal float32.
SHOAL_HOST_DEVICE inline float unit_for(Format format, float amax, bool power_of_two) {
  if (bits_of(amax) >= infinity_bits) return float_of(nan_bits);
  const float least = float_of(power_bits(format.bias + format.mantissa_bits - 127));
  const float unit = amax / format.largest > least ? amax / format.largest : least;
  return power_of_two ? float_of((bits_of(unit) + 0x7fffff) & infinity_bits) : unit;
}

SHOAL_HOST_DEVICE constexpr std::uint32_t hash_factor(int i) {
  return i == 0 ? 0x9e3779b1 : i == 1 ? 0x85ebca6b : 0xc2b2ae35;
}

// MurmurHash3's finaliser, cut to 16 bits so that adding the dither to a code's value is exact.
SHOAL_HOST_DEVICE inline float dither_for(std::uint32_t seed, std::uint32_t element) {
  std::uint32_t hash = element * hash_factor(0) + seed;
  hash = (hash ^ (hash >> 16)) * hash_factor(1);
  hash = (hash ^ (hash >> 13)) * hash_factor(2);
  return static_cast<float>(hash >> 16) * 0x1p-16f + (0x1p-17f - 0.5f);
}

}  // namespace shoal::float8
