#pragma once

#include "base/descriptor.h"
#include "shoal/communicator.h"

namespace shoal {

// Gives every rank a descriptor of rank 0's `file`. Collective, on ranks that share memory.
Descriptor share_file(Communicator& comm, Descriptor file);

}  // namespace shoal
