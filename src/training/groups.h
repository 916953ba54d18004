#pragma once

#include "training/exchange.h"

namespace shoal::training {

// The groups of one optimizer. All have the same ranks, and nothing else uses them.
struct Groups {
  // Where a rank waits for the others to start a backward pass or a step.
  [[nodiscard]] Exchange& meeting_place() const { return agreement ? *agreement : *data; }

  std::unique_ptr<Exchange> data;
  // Only if `data` is another library's, whose waits see neither signals nor deadlocks.
  std::unique_ptr<Exchange> agreement{};
  // For checkpoints and the shard server, which must work wherever the other two are waiting.
  std::shared_ptr<Exchange> control{};
};

// Splits them from a group of Shoal's.
Groups groups_from(Communicator& parent);

// Adds groups of Shoal's to one of another library, if its ranks can form any.
Groups groups_around(std::unique_ptr<Exchange> data, GroupOptions options);

}  // namespace shoal::training
