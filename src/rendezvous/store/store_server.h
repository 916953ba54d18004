#pragma once

#include <memory>

#include "base/descriptor.h"
#include "rendezvous/store/deadline.h"
#include "shoal/store.h"

namespace shoal::launch {

// The key under which the store names the first rank that has let go of it, or has died.
inline constexpr const char* left_key = "left";

// Waits until ranks 1 to size - 1 are all connected at once, and then serves them a new store from
// a thread. The listener is closed before any of them goes on, so a rank that starts again, or
// meets again, can never land in an old store.
std::unique_ptr<Store> keep_store(Descriptor listener, const std::string& job, int size,
                                  const Deadline& deadline);

}  // namespace shoal::launch
