#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shoal/communicator.h"

namespace shoal {

/// Gives every rank's bytes, in rank order. All ranks call it equally often.
using AllGather = std::function<std::vector<std::string>(const std::string& mine)>;

/// Forms a group of ranks that can already talk by other means, with no Store. `all_gather` is
/// called a few times, and not after this returns. If one rank fails to join, all throw its error.
Communicator form_group(const AllGather& all_gather, int rank, int size, GroupOptions options = {});

}  // namespace shoal
