#include "collectives/stats/straggler_detector.h"

namespace shoal {

Clock::time_point StragglerDetector::stamp(std::uint64_t round) const {
  const auto now = Clock::now();
  shm::Stamp& mine = stamp_of(node_.rank(), round);
  mine.time.store(now, std::memory_order_relaxed);
  mine.round.store(round, std::memory_order_release);
  return now;
}

StragglerDetector::Arrival StragglerDetector::last_stamped(std::uint64_t round) const {
  Arrival last{node_.rank(), Clock::time_point::min()};
  for (int rank = 0; rank < node_.size(); ++rank) {
    if (!has_stamped(rank, round)) continue;
    const auto time = stamp_of(rank, round).time.load(std::memory_order_relaxed);
    if (time > last.time) last = {rank, time};
  }
  return last;
}

void StragglerDetector::charge(std::uint64_t round, Clock::time_point since) const {
  const auto wait = Clock::now() - since;
  int unstamped = 0;
  for (int rank = 0; rank < node_.size(); ++rank) unstamped += has_stamped(rank, round) ? 0 : 1;
  if (unstamped == 0) {
    const int last = last_stamped(round).local_rank;
    if (last != node_.rank()) meter_.charge_call(last, wait);
    return;
  }
  // These all came within a spin of each other.
  for (int rank = 0; rank < node_.size(); ++rank) {
    if (!has_stamped(rank, round)) meter_.charge_call(rank, wait / unstamped);
  }
}

}  // namespace shoal
