#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "host/problem.h"

namespace shoal::host {

// How much memory the process may pin, as RDMA does with its queues and buffers.
struct LockedMemory {
  std::optional<std::uint64_t> limit;  // In bytes. None if unlimited.
  bool is_exempt = false;              // It has CAP_IPC_LOCK.

  // Present if the limit is too low for RDMA.
  [[nodiscard]] std::optional<Problem> problem() const;
};

LockedMemory locked_memory(const std::filesystem::path& root);

}  // namespace shoal::host
