// Rows of floats whose length need not be a multiple of a vector's.

#if defined(SHOAL_KERNELS_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_ROW_INL_H
#undef SHOAL_KERNELS_ROW_INL_H
#else
#define SHOAL_KERNELS_ROW_INL_H
#endif

#include "kernels/float8/float8-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

// Lanes from `count` on are `rest`, and their memory is not touched.
HWY_INLINE Floats load_up_to(const float* from, std::size_t count, float rest = 0) {
  if (HWY_LIKELY(count >= lanes)) return hn::LoadU(FloatTag(), from);
  return hn::IfThenElse(hn::FirstN(FloatTag(), count), Stretch{0, count}.load<Native<float>>(from),
                        floats(rest));
}

HWY_INLINE void store_up_to(Floats v, float* to, std::size_t count) {
  if (HWY_LIKELY(count >= lanes)) return hn::StoreU(v, FloatTag(), to);
  Stretch{0, count}.store<Native<float>>(v, to);
}

HWY_INLINE float sum_of_lanes(Floats v) {
  return hn::GetLane(hn::SumOfLanes(FloatTag(), v));
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
