#pragma once

#include "shoal/communicator.h"

namespace shoal {

// For a group that waits for its peers at exit, and must not keep them waiting in the others:
// Communicator::close_all() closes all those first, then calls `prepare`, then closes this one.
void close_last(Communicator& comm, std::function<void()> prepare);

}  // namespace shoal
