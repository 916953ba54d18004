// Rank 0's `text` on every rank, by way of an MPI launcher and with no MPI library. The text has no
// blanks and no "=". Both calls are collective, and leave the program free to use MPI as well.

#pragma once

#include <string>

#include "rendezvous/store/deadline.h"
#include "shoal/launch.h"

namespace shoal::launch {

// Every launcher takes a value this long.
inline constexpr std::size_t longest_broadcast = 255;

// MPICH and Intel MPI
std::string broadcast_by_pmi(const Launch& launch, const std::string& text,
                             const Deadline& deadline);

// Open MPI
std::string broadcast_by_pmix(const Launch& launch, const std::string& text,
                              const Deadline& deadline);

}  // namespace shoal::launch
