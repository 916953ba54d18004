#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace shoal {

// Held while Shoal reads or changes the environment.
std::unique_lock<std::recursive_mutex> lock_environment();

// An environment variable without the blanks around it, unless that leaves nothing.
std::optional<std::string> setting(const char* name);

// The items between its commas.
std::vector<std::string> list_setting(const char* name);

// One that must be 0 or 1, and is off if unset.
bool flag_setting(const char* name);

}  // namespace shoal
