#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "host/problem.h"

namespace shoal::doctor {

// What two ranks on different nodes measured. Each array has an entry for each end.
struct Link {
  std::array<int, 2> ranks{};
  std::array<std::string, 2> nodes;  // Names that tell all nodes apart.
  std::array<std::string, 2> transports;
  std::array<double, 2> gigabytes_per_second{};  // When that end sends.
  double microseconds = 0;                       // One way.
};

// The indexes of the links that are much slower than the job's good ones, the worst first.
std::vector<std::size_t> slow_links(std::span<const Link> links);

// Blames a node if it is slow with all of its peers and has several, and otherwise the link.
std::vector<host::Problem> problems_of(std::span<const Link> links);

}  // namespace shoal::doctor
