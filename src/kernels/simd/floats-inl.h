// Loops over arrays of any floating-point format.

#if defined(SHOAL_KERNELS_FLOATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_FLOATS_INL_H
#undef SHOAL_KERNELS_FLOATS_INL_H
#else
#define SHOAL_KERNELS_FLOATS_INL_H
#endif

#include "kernels/simd/lanes-inl.h"
#include "shoal/data_type.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

// Calls `Kernel<Format>::run(arguments...)` with the format of `type`.
template <template <class> class Kernel, class... Arguments>
HWY_INLINE auto run_for_float(DataType type, const Arguments&... arguments) {
  if (type == DataType::float16) return Kernel<Float16>::run(arguments...);
  if (type == DataType::bfloat16) return Kernel<BFloat16>::run(arguments...);
  if (type == DataType::float32) return Kernel<Native<float>>::run(arguments...);
  return Kernel<Native<double>>::run(arguments...);
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
