#pragma once

#include <cstddef>
#include <cstdint>
#include <random>

namespace shoal {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;
inline constexpr std::size_t cache_line = 64;

constexpr std::size_t divide_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return divide_up(value, unit) * unit;
}

constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

// SplitMix64's finaliser: a bijection in which each input bit reaches every output bit.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9;
  value = (value ^ (value >> 27)) * 0x94d049bb133111eb;
  return value ^ (value >> 31);
}

// Cannot be guessed, and does not depend on any seed that the program sets.
inline std::uint64_t random_id() {
  std::random_device source("/dev/urandom");
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace shoal
