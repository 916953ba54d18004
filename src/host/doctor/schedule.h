#pragma once

#include <span>
#include <utility>
#include <vector>

namespace shoal::doctor {

// Pairs of ranks that test their links at the same time. No node takes part in two.
using Round = std::vector<std::pair<int, int>>;

inline constexpr int most_rounds = 8;

// `node_of` gives each rank's node, numbered from 0. Up to `most_rounds` nodes, every two of them
// meet. In a larger job each node meets that many others, so the time does not grow. A node's ranks
// take turns, since they may use different ports.
std::vector<Round> link_schedule(std::span<const int> node_of);

}  // namespace shoal::doctor
