#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "base/mapping.h"
#include "shoal/array.h"
#include "training/plan.h"

namespace shoal::training {

enum class Slot : std::uint8_t {
  gradient,
  master,
  first_moment,
  second_moment,
  largest_second_moment,
};

constexpr bool can_pack(Slot slot) {
  return slot == Slot::first_moment || slot == Slot::second_moment;
}

// Those two moments to and from 8 bits.
void pack_moment(Slot moment, Input values, std::byte* packed);
void unpack_moment(Slot moment, const std::byte* packed, Output values);

// This rank's piece of each parameter's gradient and optimizer state, in the parameter's wide
// type. All start as zeros, and a slot that is never used takes no memory.
class State {
 public:
  struct Entry {
    [[nodiscard]] Output array(Slot slot) const {
      return {first.data + std::to_underlying(slot) * stride, first.count, first.type};
    }
    // A moment in 8 bits, for an optimizer that uses this in place of its array.
    [[nodiscard]] std::byte* packed(Slot moment) const;

    Output first;
    std::size_t stride;
    std::byte* first_packed;
    std::shared_ptr<Mapping> memory;
  };

  // Makes room for the parameters that the plan has gained.
  void grow(const Plan& plan);

  [[nodiscard]] const Entry& of(int parameter) const { return entries_[parameter]; }

 private:
  std::vector<Entry> entries_;
};

}  // namespace shoal::training
