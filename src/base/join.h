#pragma once

#include <format>
#include <ranges>
#include <string>
#include <string_view>

namespace shoal {

std::string join(const std::ranges::input_range auto& items, std::string_view separator) {
  return items | std::views::transform([](const auto& item) { return std::format("{}", item); }) |
         std::views::join_with(separator) | std::ranges::to<std::string>();
}

}  // namespace shoal
