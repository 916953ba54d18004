// Rows of floats whose length need not be a multiple of a vector's.

#if defined(SHOAL_KERNELS_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_KERNELS_ROW_INL_H
#undef SHOAL_KERNELS_ROW_INL_H
#else
#define SHOAL_KERNELS_ROW_INL_H
#endif

#include "kernels/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::kernels::HWY_NAMESPACE {

using Floats = hn::CappedTag<float, 16>;
using Words = hn::RebindToSigned<Floats>;

inline constexpr std::size_t lanes = hn::MaxLanes(Floats());

// Lanes from `count` on are `rest`, and their memory is not touched.
HWY_INLINE hn::Vec<Floats> load_up_to(const float* from, std::size_t count, float rest = 0) {
  if (HWY_LIKELY(count >= lanes)) return hn::LoadU(Floats(), from);
  float padded[lanes];
  hn::StoreU(hn::Set(Floats(), rest), Floats(), padded);
  std::memcpy(padded, from, count * sizeof(float));
  return hn::LoadU(Floats(), padded);
}

HWY_INLINE void store_up_to(hn::Vec<Floats> v, float* to, std::size_t count) {
  if (HWY_LIKELY(count >= lanes)) return hn::StoreU(v, Floats(), to);
  float padded[lanes];
  hn::StoreU(v, Floats(), padded);
  std::memcpy(to, padded, count * sizeof(float));
}

HWY_INLINE float sum_of_lanes(hn::Vec<Floats> v) {
  return hn::GetLane(hn::SumOfLanes(Floats(), v));
}

}  // namespace shoal::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
