#pragma once

// Plain scalar arithmetic to compare the kernels and the collectives with.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "shoal/reduction.h"

namespace shoal::testing {
namespace reference {

using Bytes = std::vector<std::byte>;

template <class T>
T read(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

template <class T>
void write(Bytes& bytes, std::size_t index, T value) {
  std::memcpy(&bytes[index * sizeof value], &value, sizeof value);
}

// A 16-bit float, converted by its definition and not by the kernels' bit arithmetic.
template <int FractionBits>
struct ShortFloat {
  using Bits = std::uint16_t;
  using Value = float;
  static constexpr int fraction_bits = FractionBits;
  static constexpr int one = 1 << FractionBits;
  static constexpr int bias = (1 << (14 - FractionBits)) - 1;
  static constexpr int infinity = 0x8000 - one;

  static float decode(Bits bits) {
    const int magnitude = bits & 0x7fff;
    if (magnitude > infinity) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = std::max(magnitude / one, 1);
    const auto significand = static_cast<float>(magnitude - (exponent - 1) * one);
    const float value = magnitude == infinity
                            ? std::numeric_limits<float>::infinity()
                            : std::ldexp(significand, exponent - bias - FractionBits);
    return bits == magnitude ? value : -value;
  }

  static Bits encode(float value) {
    if (std::isnan(value)) return infinity + one / 2;
    int magnitude = std::isinf(value) ? infinity : 0;
    if (std::isfinite(value) && value != 0) {
      const int exponent = std::max(std::ilogb(value) + bias, 1);
      const auto significand =
          std::lrint(std::ldexp(std::abs(value), FractionBits + bias - exponent));
      magnitude = std::min((exponent - 1) * one + static_cast<int>(significand), infinity);
    }
    return static_cast<Bits>(std::signbit(value) ? magnitude | 0x8000 : magnitude);
  }
};

template <class T>
struct LongFloat {
  using Bits = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  using Value = T;
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;

  static T decode(Bits bits) { return std::bit_cast<T>(bits); }
  static Bits encode(T value) {
    return std::bit_cast<Bits>(std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value);
  }
};

inline bool is_complex(DataType type) {
  return type >= DataType::complex32 && type <= DataType::complex128;
}

inline bool is_floating(DataType type) {
  return type >= DataType::float16 && type <= DataType::complex128;
}

// Calls `visitor` with the format of a real type, or of the parts of a complex one.
template <class Visitor>
auto visit_float(DataType type, Visitor visitor) {
  if (type == DataType::bfloat16) return visitor(ShortFloat<7>());
  if (type == DataType::float16 || type == DataType::complex32) return visitor(ShortFloat<10>());
  if (type == DataType::float32 || type == DataType::complex64) return visitor(LongFloat<float>());
  return visitor(LongFloat<double>());
}

template <class Format>
Bytes reduce_reals(ReduceOp op, const std::vector<Bytes>& sources,
                   const std::vector<double>& factors) {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  Bytes result(sources[0].size());
  for (std::size_t i = 0; i < result.size() / sizeof(Bits); ++i) {
    Value total = 0;
    for (std::size_t source = 0; source < sources.size(); ++source) {
      Value x = Format::decode(read<Bits>(sources[source], i));
      if (op == ReduceOp::premul_sum) x *= static_cast<Value>(factors[source]);
      if (source == 0 || std::isnan(x)) {
        total = x;
      } else if (op == ReduceOp::product) {
        total *= x;
      } else if (op == ReduceOp::min) {
        total = std::min(total, x);
      } else if (op == ReduceOp::max) {
        total = std::max(total, x);
      } else {
        total += x;
      }
    }
    if (op == ReduceOp::avg) total /= static_cast<Value>(sources.size());
    write(result, i, Format::encode(total));
  }
  return result;
}

template <class Format>
Bytes multiply_complex(const std::vector<Bytes>& sources) {
  using Bits = typename Format::Bits;
  Bytes result(sources[0].size());
  for (std::size_t i = 0; i < result.size() / sizeof(Bits); i += 2) {
    auto real = Format::decode(read<Bits>(sources[0], i));
    auto imaginary = Format::decode(read<Bits>(sources[0], i + 1));
    for (std::size_t source = 1; source < sources.size(); ++source) {
      const auto x = Format::decode(read<Bits>(sources[source], i));
      const auto y = Format::decode(read<Bits>(sources[source], i + 1));
      const auto next_real = real * x - imaginary * y;
      imaginary = real * y + imaginary * x;
      real = next_real;
    }
    write(result, i, Format::encode(real));
    write(result, i + 1, Format::encode(imaginary));
  }
  return result;
}

inline __int128_t combine_integers(ReduceOp op, __int128_t a, __int128_t b) {
  switch (op) {
    case ReduceOp::product:
      return static_cast<__int128_t>(static_cast<__uint128_t>(a) * static_cast<__uint128_t>(b));
    case ReduceOp::min:
      return std::min(a, b);
    case ReduceOp::max:
      return std::max(a, b);
    case ReduceOp::bit_and:
      return a & b;
    case ReduceOp::bit_or:
      return a | b;
    case ReduceOp::bit_xor:
      return a ^ b;
    default:
      return a + b;
  }
}

// Converting to bool, on the way in and on the way out, is all that booleans need.
template <class T, class Stored = T>
Bytes reduce_integers(ReduceOp op, const std::vector<Bytes>& sources) {
  Bytes result(sources[0].size());
  for (std::size_t i = 0; i < result.size() / sizeof(T); ++i) {
    __int128_t total = 0;
    for (std::size_t source = 0; source < sources.size(); ++source) {
      const auto x = static_cast<T>(read<Stored>(sources[source], i));
      total = combine_integers(source == 0 ? ReduceOp::sum : op, total, x);
    }
    if (op == ReduceOp::avg) total /= static_cast<__int128_t>(sources.size());
    write(result, i, static_cast<T>(total));
  }
  return result;
}

}  // namespace reference

// What kernels::reduce must give, bit for bit. Only premul_sum reads `factors`.
inline std::vector<std::byte> reference_reduce(DataType type, ReduceOp op,
                                               const std::vector<std::vector<std::byte>>& sources,
                                               const std::vector<double>& factors) {
  using namespace reference;
  if (!is_defined(op, type)) throw std::invalid_argument("the reduction is not defined");
  switch (type) {
    case DataType::boolean:
      return reduce_integers<bool, std::uint8_t>(op, sources);
    case DataType::uint8:
      return reduce_integers<std::uint8_t>(op, sources);
    case DataType::int8:
      return reduce_integers<std::int8_t>(op, sources);
    case DataType::uint16:
      return reduce_integers<std::uint16_t>(op, sources);
    case DataType::int16:
      return reduce_integers<std::int16_t>(op, sources);
    case DataType::uint32:
      return reduce_integers<std::uint32_t>(op, sources);
    case DataType::int32:
      return reduce_integers<std::int32_t>(op, sources);
    case DataType::uint64:
      return reduce_integers<std::uint64_t>(op, sources);
    case DataType::int64:
      return reduce_integers<std::int64_t>(op, sources);
    default:
      return visit_float(type, [&]<class Format>(Format) {
        if (is_complex(type) && op == ReduceOp::product) return multiply_complex<Format>(sources);
        return reduce_reals<Format>(op, sources, factors);
      });
  }
}

// Finite values. Booleans are 0 or 1 and integers span their whole range. Floats of 16 bits or more
// have magnitudes from 1/8 up to 2 and full fractions, so the order of a sum shows in its bits.
inline std::vector<std::byte> random_elements(DataType type, std::size_t count,
                                              std::mt19937_64& random) {
  using namespace reference;
  Bytes bytes(count * size_of(type));
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[at], &word, std::min(sizeof word, bytes.size() - at));
  }
  if (type == DataType::boolean) {
    for (std::byte& byte : bytes) byte &= std::byte{1};
  } else if (is_floating(type)) {
    visit_float(type, [&]<class Format>(Format) {
      using Bits = typename Format::Bits;
      const Bits sign = Format::encode(-0.0f);
      const Bits smallest = Format::encode(0.125f);
      const Bits four_binades = (Bits{4} << Format::fraction_bits) - 1;
      for (std::size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
        write(bytes, i,
              static_cast<Bits>(smallest + (read<Bits>(bytes, i) & (sign | four_binades))));
      }
    });
  } else if (type > DataType::complex128 && type != DataType::byte) {
    // With the exponent's top bit clear and its next bit set, every 8-bit float is finite.
    for (std::byte& byte : bytes) byte = (byte & ~std::byte{0x40}) | std::byte{0x20};
  }
  return bytes;
}

}  // namespace shoal::testing
