#pragma once

#include <algorithm>
#include <array>
#include <string>
#include <vector>

namespace shoal::host {

// What UCX finds on this machine.
struct UcxFacts {
  std::string version;
  std::string library;
  std::vector<std::string> resources;  // Such as "tcp/eth0" and "rc_verbs/mlx5_0:1".
};

inline bool is_rdma(const std::string& resource) {
  return std::ranges::any_of(std::array{"rc_", "dc_", "ud_", "srd"},
                             [&](const char* prefix) { return resource.starts_with(prefix); });
}

}  // namespace shoal::host
