#include "sharding/state.h"

#include <sys/mman.h>

#include "base/numbers.h"
#include "kernels/gradient.h"

namespace shoal::sharding {

void State::grow(const Plan& plan) {
  const auto added = std::span(plan.parameters()).subspan(entries_.size());
  const auto bytes_of = [](const Placement& placement) {
    const DataType type = kernels::wide_type_for(placement.shape.type);
    return round_up(placement.piece.count() * size_of(type), cache_line);
  };
  std::size_t slot_bytes = 0;
  for (const Placement& placement : added) slot_bytes += bytes_of(placement);
  // The update walks the slots side by side. Staggered, they fall in different cache sets.
  const std::size_t stride = round_up(slot_bytes, shm::page_size()) + 11 * cache_line;
  constexpr auto slots = static_cast<std::size_t>(Slot::largest_second_moment) + 1;

  const auto memory = std::make_shared<shm::Mapping>(shm::Mapping::anonymous(slots * stride));
  madvise(memory->data(), memory->size(), MADV_HUGEPAGE);
  std::byte* next = memory->data();
  for (const Placement& placement : added) {
    const Output first(next, placement.piece.count(), kernels::wide_type_for(placement.shape.type));
    entries_.push_back({first, stride, memory});
    next += bytes_of(placement);
  }
}

}  // namespace shoal::sharding
