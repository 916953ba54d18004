#pragma once

#include <cerrno>
#include <format>
#include <string_view>
#include <system_error>

#include "shoal/error.h"

namespace shoal {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, std::format_string<Args...> format, Args&&... args) {
  throw Error(kind, std::format(format, std::forward<Args>(args)...));
}

// Reports errno. `action` completes "cannot ...".
[[noreturn]] inline void fail_system(std::string_view action) {
  fail(ErrorKind::system, "cannot {}: {}", action, std::generic_category().message(errno));
}

}  // namespace shoal
