#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace shoal::host {

// The user-space half of RDMA: libibverbs, and a provider for each make of device.
struct Verbs {
  std::string library;                 // Empty if there is none.
  std::string release;                 // "rdma-core 44.0", "MLNX_OFED_LINUX-5.8-1.0.1.1" or empty.
  std::vector<std::string> providers;  // "mlx5"

  [[nodiscard]] bool has_provider_for(std::string_view kernel_driver) const;
};

// Looks at files only, and loads nothing.
Verbs find_verbs(const std::filesystem::path& root);

}  // namespace shoal::host
