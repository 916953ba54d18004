#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <set>
#include <sstream>

#include "base/fail.h"
#include "base/log.h"
#include "base/process.h"
#include "base/spelling.h"

namespace shoal {
namespace {

constexpr std::string_view prefix = "SHOAL_";

std::string trimmed(const std::string& text) {
  constexpr const char* blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::string upper_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'a' && letter <= 'z') letter += 'A' - 'a';
  }
  return text;
}

// Short and in ASCII, which also shows a pasted dash or quote for what it is.
std::string shown(std::string_view text) {
  constexpr std::size_t longest = 200;
  std::string safe;
  for (const unsigned char byte : text.substr(0, longest)) {
    safe += byte >= ' ' && byte <= '~' ? std::format("{:c}", byte) : std::format("\\x{:02x}", byte);
  }
  return text.size() > longest ? safe + "..." : safe;
}

[[noreturn]] void refuse(std::string_view name, std::string_view text, std::string_view wanted) {
  fail(ErrorKind::invalid_argument, "{} is \"{}\", but must be {}", name, shown(text), wanted);
}

template <class Number>
std::optional<Number> whole_number(std::string_view text) {
  Number number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || text.starts_with('-')) return std::nullopt;
  return number;
}

std::vector<std::string> items_of(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> items;
  for (std::string item; std::getline(stream, item, ',');) items.push_back(trimmed(item));
  return items;
}

SettingValue as_flag(std::string_view name, const std::string& text) {
  const std::string word = upper_case(text);
  if (word == "1" || word == "TRUE" || word == "YES" || word == "ON") return true;
  if (word == "0" || word == "FALSE" || word == "NO" || word == "OFF") return false;
  refuse(name, text, "1 or 0 (or true or false, yes or no, on or off)");
}

SettingValue as_mebibytes(std::string_view name, const std::string& text) {
  constexpr std::int64_t most = 1 << 30;
  const auto number = whole_number<std::int64_t>(text);
  if (number && *number <= most) return *number;
  refuse(name, text, std::format("a whole number of MiB from 0 to {}", most));
}

SettingValue as_text(std::string_view /*name*/, const std::string& text) {
  return text;
}

SettingValue as_folder(std::string_view name, const std::string& text) {
  if (std::error_code ignored; std::filesystem::is_directory(text, ignored)) return text;
  refuse(name, text, "a folder");
}

SettingValue as_names(std::string_view name, const std::string& text) {
  std::vector<std::string> names = items_of(text);
  std::erase(names, "");
  if (names.empty() && !text.empty()) refuse(name, text, "names with commas between them");
  return names;
}

SettingValue as_nodes(std::string_view name, const std::string& text) {
  const std::vector<std::string> items = items_of(text);
  std::vector<int> numbers;
  for (const std::string& item : items) {
    const auto number = whole_number<int>(item);
    if (!number || (*number == 0 && items.size() == 1)) {
      refuse(name, text, "a number of nodes, or each rank's node as in 0,0,1");
    }
    numbers.push_back(*number);
  }
  return numbers;
}

constexpr auto table = std::to_array<KnownSetting>({
    {"SHOAL_BIND", "1", as_flag},
    {"SHOAL_GPU_KERNELS", "0", as_flag},
    {"SHOAL_INTERFACES", "", as_names},
    {"SHOAL_KEEP_FREED_MIB", "1024", as_mebibytes},
    {"SHOAL_REQUIRE_RDMA", "0", as_flag},
    {"SHOAL_SHARE_WEIGHTS", "1", as_flag},
    {"SHOAL_SPLIT", "", as_nodes},
    {"SHOAL_SYSTEM_ROOT", "/", as_folder},
    {"SHOAL_UCX_LIBRARY", "libucp.so.0", as_text},
    {"SHOAL_VERBOSE", "0", as_flag},
    {"SHOAL_WITHOUT_TORCH", "0", as_text},  // Only the build reads it.
});

const KnownSetting* find_setting(std::string_view name) {
  const auto found = std::ranges::find(table, name, &KnownSetting::name);
  return found != table.end() ? &*found : nullptr;
}

// Kubernetes gives every pod such variables for each service, which may well be called shoal-x.
bool is_of_a_service(std::string_view name) {
  return name.contains("_SERVICE_") || name.contains("_PORT");
}

// A name that is slightly off, in case, spelling or prefix, or that stops short.
const KnownSetting* find_meant(const std::string& name) {
  const std::string upper = upper_case(name);
  const auto distance = [&](const KnownSetting& known) -> std::size_t {
    const std::string_view right = known.name;
    const bool is_cut = upper.size() >= prefix.size() + 3 && right.starts_with(upper);
    return is_cut ? 1 : edit_distance(upper, right);
  };
  const auto nearest = std::ranges::min_element(table, {}, distance);
  const std::size_t allowed =
      upper.starts_with(prefix) ? std::max<std::size_t>(2, upper.size() / 5) : 2;
  return distance(*nearest) <= allowed ? &*nearest : nullptr;
}

void warn_of_unknown_names() {
  constexpr std::size_t longest_name = 64;
  struct Warned {
    std::set<std::string> names;
  };
  const auto lock = lock_environment();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string name(*entry, std::min(std::strcspn(*entry, "="), longest_name));
    // Spares the other few hundred variables a spelling check.
    if (edit_distance(upper_case(name.substr(0, prefix.size())), prefix) > 2) continue;
    if (find_setting(name) != nullptr || is_of_a_service(name)) continue;
    const KnownSetting* meant = find_meant(name);
    if (meant == nullptr && !name.starts_with(prefix)) continue;
    if (!per_process<Warned>().names.insert(name).second) continue;
    warn(std::format(
        "{} is not a setting, and has no effect. {}", shown(name),
        meant != nullptr ? std::format("Did you mean {}?", meant->name) : "See docs/settings.md."));
  }
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_environment() {
  struct Environment {
    std::recursive_mutex mutex;
  };
  return std::unique_lock(per_process<Environment>().mutex);
}

std::optional<std::string> environment_value(const char* name) {
  const auto lock = lock_environment();
  const char* value = std::getenv(name);
  std::string text = trimmed(value != nullptr ? value : "");
  if (text.empty()) return std::nullopt;
  return text;
}

std::span<const KnownSetting> known_settings() {
  return table;
}

SettingValue read_setting(std::string_view name) {
  const KnownSetting* known = find_setting(name);
  if (known == nullptr) fail(ErrorKind::invalid_argument, "{} is not a setting", name);
  return known->parse(name, environment_value(known->name).value_or(known->otherwise));
}

void check_settings() {
  warn_of_unknown_names();
  for (const KnownSetting& known : table) read_setting(known.name);
}

}  // namespace shoal
