// The part of torch's TCPStore protocol that a Store needs, so that one client serves both
// torchrun's store and ours. Numbers are in the machine's byte order.
//
//   validate  magic (4 bytes)       once, first
//   set       key, value
//   get       key                -> value
//   check     1 (8 bytes), key   -> Answer
//
// A rank greets our server by checking a key that describes the rank. torch answers `absent`. We
// answer `wait` at once, and then `admitted` when all ranks have come, or `refused` and the reason.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shoal::launch::wire {

enum class Query : char { validate = 0, set = 1, get = 3, check = 5 };
enum class Answer : char { present = 0, absent = 1, wait = 'w', admitted = 'a', refused = 'r' };

inline constexpr std::uint32_t magic = 0x3C85F7CE;
inline constexpr std::uint64_t longest_text = 1 << 28;

template <class Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string text(std::string_view value) {
  return bytes_of<std::uint64_t>(value.size()).append(value);
}

inline std::string check(std::string_view key) {
  return bytes_of(Query::check) + bytes_of<std::uint64_t>(1) + text(key);
}

// The greeting's key goes on with the size and the rank.
inline std::string greeting_of(const std::string& job) {
  return "shoal-greeting " + job + "\n";
}

}  // namespace shoal::launch::wire
