#pragma once

// Include this before any Highway header, so that all kernels are built for the same targets.
// The kernels keep vectors in arrays, which SVE's sizeless types forbid; those CPUs run NEON.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)

#include <string_view>

namespace shoal::kernels {

// The instruction set that the kernels run with, as Highway names it: "AVX2", for example.
std::string_view target_name();

}  // namespace shoal::kernels
