#include "collectives/progress/uninterruptible.h"

namespace shoal {
namespace {

constexpr std::chrono::seconds longest_uninterrupted_wait{10};

thread_local int open_sections = 0;

}  // namespace

UninterruptibleSection::UninterruptibleSection() {
  ++open_sections;
}

UninterruptibleSection::~UninterruptibleSection() {
  --open_sections;
}

bool UninterruptibleSection::allows_interrupt(Clock::time_point start) {
  return open_sections == 0 || Clock::now() - start >= longest_uninterrupted_wait;
}

}  // namespace shoal
