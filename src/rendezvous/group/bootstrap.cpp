#include "rendezvous/group/bootstrap.h"

#include <charconv>

#include "base/fail.h"

namespace shoal {

std::string pack(const std::vector<std::string>& items) {
  std::string packed;
  for (const std::string& item : items) packed += std::to_string(item.size()) + ':' + item;
  return packed;
}

std::vector<std::string> unpack(std::string_view packed, std::size_t least) {
  std::vector<std::string> items;
  while (!packed.empty()) {
    std::size_t length = 0;
    const auto [colon, error] = std::from_chars(packed.begin(), packed.end(), length);
    const std::size_t start = colon - packed.begin() + 1;
    if (error != std::errc() || start > packed.size() || length > packed.size() - start) {
      fail_as_damaged();
    }
    items.emplace_back(packed.substr(start, length));
    packed.remove_prefix(start + length);
  }
  if (items.size() < least) fail_as_damaged();
  return items;
}

int unpack_number(std::string_view digits, int most) {
  int number = -1;
  const char* end = std::from_chars(digits.begin(), digits.end(), number).ptr;
  if (end != digits.end() || number < 0 || number > most) fail_as_damaged();
  return number;
}

ErrorKind unpack_error_kind(std::string_view digits) {
  return static_cast<ErrorKind>(unpack_number(digits, static_cast<int>(ErrorKind::system)));
}

void fail_as_damaged() {
  fail(ErrorKind::system,
       "a value that another rank has shared, or the store has kept, is damaged");
}

}  // namespace shoal
