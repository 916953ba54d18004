#pragma once

#include "base/clock.h"

namespace shoal {

// While one lives, this thread's waits do not call GroupOptions::check_interrupt, so that work
// which must not be left half done runs to its end. A wait that is deadlocked, or that has lasted
// 10 s, can still be interrupted. Sections nest.
class UninterruptibleSection {
 public:
  UninterruptibleSection();
  UninterruptibleSection(const UninterruptibleSection&) = delete;
  UninterruptibleSection& operator=(const UninterruptibleSection&) = delete;
  ~UninterruptibleSection();

  // Whether a wait of this thread that began at `start` may check for interrupts now.
  static bool allows_interrupt(Clock::time_point start);
};

}  // namespace shoal
