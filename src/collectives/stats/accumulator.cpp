#include "collectives/stats/accumulator.h"

namespace shoal {

Accumulator::Accumulator(int ranks, std::function<Reading()> source)
    : source_(std::move(source)), settled_(ranks), at_reset_(ranks) {}

void Accumulator::include(std::shared_ptr<Accumulator> part, std::vector<int> ranks) {
  const std::lock_guard lock(mutex_);
  settle_closed_parts();
  if (std::ranges::contains(parts_, part, &Part::accumulator)) return;
  parts_.push_back({std::move(part), std::move(ranks)});
}

// A program that makes one optimizer after another must not pile up their accumulators.
void Accumulator::settle_closed_parts() {
  std::erase_if(parts_, [&](const Part& part) {
    Accumulator& other = *part.accumulator;
    const std::lock_guard lock(other.mutex_);
    other.settle_closed_parts();
    if (other.source_ || !other.parts_.empty()) return false;
    settled_.add(other.settled_, part.ranks);
    return true;
  });
}

Accumulator::Reading Accumulator::read_all() {
  Reading all{settled_};
  if (source_) {
    all = source_();
    all.counters.values += settled_.values;
  }
  for (const Part& part : parts_) {
    const std::lock_guard lock(part.accumulator->mutex_);
    const Reading reading = part.accumulator->read_all();
    all.counters.add(reading.counters, part.ranks);
    all.connections += reading.connections;
  }
  return all;
}

Accumulator::Reading Accumulator::read() {
  const std::lock_guard lock(mutex_);
  Reading reading = read_all();
  reading.counters.values -= at_reset_.values;
  reading.period = Clock::now() - reset_time_;
  return reading;
}

void Accumulator::reset() {
  const std::lock_guard lock(mutex_);
  at_reset_ = read_all().counters;
  reset_time_ = Clock::now();
}

void Accumulator::close() {
  const std::lock_guard lock(mutex_);
  settled_.values += source_().counters.values;
  source_ = nullptr;
}

}  // namespace shoal
