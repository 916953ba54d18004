#pragma once

#include <memory>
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

// This rank's piece of each parameter's gradient and optimizer state, in the parameter's wide
// type. All start as zeros, and a slot that is never used takes no memory.
class State {
 public:
  // Makes room for the parameters that the plan has gained.
  void grow(const Plan& plan);

  [[nodiscard]] Output array(int parameter, Slot slot) const {
    const Entry& entry = entries_[parameter];
    return {entry.first.data + static_cast<std::size_t>(slot) * entry.stride, entry.first.count,
            entry.first.type};
  }

  // The first or second moment in 8 bits, for an optimizer that uses this in place of its array.
  [[nodiscard]] std::byte* packed(int parameter, Slot moment) const;
  // Those moments from and to arrays of the piece's count.
  void pack(int parameter, Slot moment, Input values) const;
  void unpack(int parameter, Slot moment, Output values) const;

  // What keeps a parameter's arrays mapped.
  [[nodiscard]] std::shared_ptr<void> owner(int parameter) const {
    return entries_[parameter].memory;
  }

 private:
  struct Entry {
    Output first;
    std::size_t stride;
    std::byte* packed;
    std::shared_ptr<Mapping> memory;
  };

  std::vector<Entry> entries_;
};

}  // namespace shoal::training
