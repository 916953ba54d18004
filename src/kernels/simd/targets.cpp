#include "kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd/targets.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

namespace shoal::kernels::HWY_NAMESPACE {
namespace {

std::string_view target_name() {
  return hwy::TargetName(HWY_TARGET);
}

}  // namespace
}  // namespace shoal::kernels::HWY_NAMESPACE

#if HWY_ONCE
namespace shoal::kernels {

HWY_EXPORT(target_name);

std::string_view target_name() {
  return HWY_DYNAMIC_DISPATCH(target_name)();
}

}  // namespace shoal::kernels
#endif
