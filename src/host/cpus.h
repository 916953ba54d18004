#pragma once

#include <bitset>
#include <filesystem>
#include <optional>
#include <string>

namespace shoal::host {

using CpuSet = std::bitset<4096>;

// The CPUs that the calling thread may run on.
CpuSet allowed_cpus();

// Reads the kernel's notation: "0-3,8".
CpuSet parse_cpu_list(const std::string& text);

// How many CPUs' worth of time the process's control groups (v1 or v2) allow, if they limit it.
// `root` stands for "/".
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shoal::host
