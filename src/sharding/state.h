#pragma once

#include <memory>
#include <vector>

#include "sharding/plan.h"
#include "shoal/array.h"
#include "transport/shm/mapping.h"

namespace shoal::sharding {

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

  // What keeps a parameter's arrays mapped.
  [[nodiscard]] std::shared_ptr<void> owner(int parameter) const {
    return entries_[parameter].memory;
  }

 private:
  struct Entry {
    Output first;
    std::size_t stride;
    std::shared_ptr<shm::Mapping> memory;
  };

  std::vector<Entry> entries_;
};

}  // namespace shoal::sharding
