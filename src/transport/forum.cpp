#include "transport/forum.h"

#include <charconv>

#include "base/fail.h"

namespace shoal {

std::string pack(const std::vector<std::string>& items) {
  std::string packed;
  for (const std::string& item : items) packed += std::to_string(item.size()) + ':' + item;
  return packed;
}

std::vector<std::string> unpack(std::string_view packed) {
  std::vector<std::string> items;
  while (!packed.empty()) {
    std::size_t length = 0;
    const auto [colon, error] = std::from_chars(packed.begin(), packed.end(), length);
    const std::size_t start = colon - packed.begin() + 1;
    if (error != std::errc() || start > packed.size() || length > packed.size() - start) {
      fail(ErrorKind::system, "a value in the store is damaged");
    }
    items.emplace_back(packed.substr(start, length));
    packed.remove_prefix(start + length);
  }
  return items;
}

}  // namespace shoal
