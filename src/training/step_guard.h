#pragma once

#include <algorithm>
#include <cstdint>

namespace shoal::training {

// Counts the steps that were skipped for a non-finite gradient, and adapts the loss scale.
struct StepGuard {
  void record(bool is_finite) {
    skipped += is_finite ? 0 : 1;
    skipped_in_a_row = is_finite ? 0 : skipped_in_a_row + 1;
    good_in_a_row = is_finite ? good_in_a_row + 1 : 0;
    if (!scale_is_dynamic) return;
    if (!is_finite) {
      if (++overflows >= hysteresis) loss_scale = std::max(loss_scale / 2, least_scale);
      return;
    }
    const bool grows = good_in_a_row % growth_interval == 0;
    if (grows) loss_scale *= 2;
    if (grows || hysteresis_is_consecutive) overflows = 0;
  }

  bool scale_is_dynamic = false;
  double loss_scale = 1;
  double least_scale = 1;
  std::int64_t growth_interval = 2000;
  // The scale halves from this many overflows on, counted since it last grew or else in a row.
  std::int64_t hysteresis = 1;
  bool hysteresis_is_consecutive = false;

  std::int64_t overflows = 0;
  std::int64_t skipped = 0;
  std::int64_t skipped_in_a_row = 0;
  std::int64_t good_in_a_row = 0;
};

}  // namespace shoal::training
