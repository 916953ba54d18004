#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::host {

// What stands for "/" when the machine's devices and libraries are looked up: SHOAL_SYSTEM_ROOT.
std::filesystem::path system_root();

// Empty if the file cannot be read, which in sysfs often means that it has no value.
std::string first_line(const std::filesystem::path& file);

// The rest of the first line that starts with `key`, without the blanks and colon between them.
std::optional<std::string> field_of(const std::filesystem::path& file, std::string_view key);

// The names in a folder, with "2" before "10". Empty if there is no such folder.
std::vector<std::string> names_in(const std::filesystem::path& folder);

}  // namespace shoal::host
