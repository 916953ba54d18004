#pragma once

#include <bitset>
#include <filesystem>
#include <optional>

namespace shoal::host {

using CpuSet = std::bitset<4096>;

// The CPUs that the calling thread may run on.
CpuSet allowed_cpus();

// How many CPUs' worth of time the process's control groups (v1 or v2) allow, if they limit it.
// `root` stands for "/".
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shoal::host
