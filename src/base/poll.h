#pragma once

#include <poll.h>

#include <span>
#include <vector>

#include "base/clock.h"

namespace shoal {

// Returns when one of the descriptors can be read, a signal comes, or `limit` has passed.
inline void await_input(std::span<const int> descriptors, Milliseconds limit) {
  std::vector<pollfd> watched;
  for (const int descriptor : descriptors) watched.push_back({descriptor, POLLIN, 0});
  poll(watched.data(), watched.size(), static_cast<int>(limit.count()));
}

}  // namespace shoal
