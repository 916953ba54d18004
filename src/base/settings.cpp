#include "base/settings.h"

#include <cstdlib>
#include <sstream>

#include "base/fail.h"
#include "base/process.h"

namespace shoal {
namespace {

std::string trimmed(const std::string& text) {
  constexpr const char* blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_environment() {
  struct Environment {
    std::recursive_mutex mutex;
  };
  return std::unique_lock(per_process<Environment>().mutex);
}

std::optional<std::string> setting(const char* name) {
  const auto lock = lock_environment();
  const char* value = std::getenv(name);
  std::string text = trimmed(value != nullptr ? value : "");
  if (text.empty()) return std::nullopt;
  return text;
}

std::vector<std::string> list_setting(const char* name) {
  std::istringstream text(setting(name).value_or(""));
  std::vector<std::string> items;
  for (std::string item; std::getline(text, item, ',');) {
    if (!trimmed(item).empty()) items.push_back(trimmed(item));
  }
  return items;
}

bool flag_setting(const char* name) {
  const std::string value = setting(name).value_or("0");
  if (value != "0" && value != "1") {
    fail(ErrorKind::invalid_argument, "{} is \"{}\", but must be 0 or 1", name, value);
  }
  return value == "1";
}

}  // namespace shoal
