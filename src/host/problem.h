#pragma once

#include <string>

namespace shoal::host {

// Something about a machine that costs speed or stops a job. Both are whole sentences.
struct Problem {
  std::string what;
  std::string fix;

  bool operator==(const Problem&) const = default;
};

}  // namespace shoal::host
