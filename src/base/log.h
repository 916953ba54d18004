#pragma once

#include <cstdio>
#include <format>
#include <string_view>

#include "base/settings.h"

namespace shoal {

inline void warn(std::string_view text) {
  std::fputs(std::format("shoal: warning: {}\n", text).c_str(), stderr);
}

// A choice that Shoal has made for the user.
inline void inform(std::string_view text) {
  if (setting<bool>("SHOAL_VERBOSE")) std::fputs(std::format("shoal: {}\n", text).c_str(), stderr);
}

}  // namespace shoal
