#pragma once

#include <vector>

#include "base/numbers.h"
#include "base/parallel.h"
#include "training/plan.h"

namespace shoal::training {

// Threads share out runs of this many elements. The cut does not depend on the number of threads,
// so neither does the norm.
inline constexpr std::size_t task_elements = 32 * kib;

// Cuts arrays into tasks of about equal size. A task is a list of ranges of arrays.
class Tasks {
 public:
  template <class CountOf>
  Tasks(std::size_t arrays, const CountOf& count_of) {
    std::size_t room = 0;
    for (std::size_t array = 0; array < arrays; ++array) {
      const std::size_t count = count_of(array);
      for (std::size_t first = 0; first < count; first += task_elements) {
        const Range range{first, std::min(first + task_elements, count)};
        if (range.count() > room) {
          starts_.push_back(parts_.size());
          room = task_elements;
        }
        room -= range.count();
        parts_.emplace_back(array, range);
      }
    }
    starts_.push_back(parts_.size());
  }

  [[nodiscard]] std::size_t parts() const { return parts_.size(); }

  // Calls `visit(part, array, range)` for every part.
  template <class Visit>
  void run(const ParallelFor& parallel_for, const Visit& visit) const {
    parallel_for(starts_.size() - 1, [&](std::size_t first, std::size_t last) {
      for (std::size_t part = starts_[first]; part < starts_[last]; ++part) {
        visit(part, parts_[part].first, parts_[part].second);
      }
    });
  }

 private:
  std::vector<std::pair<std::size_t, Range>> parts_;
  std::vector<std::size_t> starts_;
};

}  // namespace shoal::training
