#include "training/state.h"

#include <sys/mman.h>

#include "base/numbers.h"
#include "kernels/float8/packing.h"
#include "kernels/optim/gradient.h"

namespace shoal::training {
namespace {

kernels::Packing packing_of(Slot moment) {
  return moment == Slot::first_moment ? kernels::Packing::first_moment
                                      : kernels::Packing::second_moment;
}

std::size_t moment_bytes(std::size_t count) {
  return round_up(kernels::packed_bytes(kernels::Packing::first_moment, count), cache_line);
}

}  // namespace

void State::grow(const Plan& plan) {
  const auto added = std::span(plan.parameters()).subspan(entries_.size());
  const auto bytes_of = [](const Placement& placement) {
    const DataType type = kernels::wide_type_for(placement.shape.type);
    return round_up(placement.piece.count() * size_of(type), cache_line);
  };
  std::size_t slot_bytes = 0;
  std::size_t packed_bytes = 0;
  for (const Placement& placement : added) {
    slot_bytes += bytes_of(placement);
    packed_bytes += 2 * moment_bytes(placement.piece.count());
  }
  // The update walks the slots side by side. Staggered, they fall in different cache sets.
  const std::size_t stride = round_up(slot_bytes, page_size()) + 11 * cache_line;
  constexpr auto slots = static_cast<std::size_t>(Slot::largest_second_moment) + 1;

  const auto memory = std::make_shared<Mapping>(Mapping::anonymous(slots * stride + packed_bytes));
  madvise(memory->data(), memory->size(), MADV_HUGEPAGE);
  std::byte* next = memory->data();
  std::byte* packed = next + slots * stride;
  for (const Placement& placement : added) {
    const Output first(next, placement.piece.count(), kernels::wide_type_for(placement.shape.type));
    entries_.push_back({first, stride, packed, memory});
    next += bytes_of(placement);
    packed += 2 * moment_bytes(first.count);
  }
}

std::byte* State::Entry::packed(Slot moment) const {
  return first_packed + (moment == Slot::first_moment ? 0 : moment_bytes(first.count));
}

void pack_moment(Slot moment, Input values, std::byte* packed) {
  kernels::pack(packing_of(moment), values, packed);
}

void unpack_moment(Slot moment, const std::byte* packed, Output values) {
  kernels::unpack(packing_of(moment), {&packed, 1}, values);
}

}  // namespace shoal::training
