#include "host/doctor/schedule.h"

#include <algorithm>
#include <map>

namespace shoal::doctor {

// A round-robin tournament by the circle method. An odd number of nodes sit in a circle, and in
// each round those whose numbers have a certain sum meet. That leaves one over, which meets the
// node outside the circle if there is one.
std::vector<Round> link_schedule(std::span<const int> node_of) {
  std::map<int, std::vector<int>> ranks_of;
  int largest = 0;
  for (int rank = 0; rank < std::ssize(node_of); ++rank) {
    std::vector<int>& ranks = ranks_of[node_of[rank]];
    ranks.push_back(rank);
    largest = std::max(largest, static_cast<int>(ranks.size()));
  }
  const auto nodes = static_cast<int>(ranks_of.size());
  if (nodes < 2) return {};
  const int circle = nodes % 2 == 1 ? nodes : nodes - 1;

  std::vector<Round> rounds(std::min(std::max(circle, largest), most_rounds));
  const auto count = static_cast<int>(rounds.size());
  std::vector<std::size_t> meetings(nodes);
  const auto next_rank = [&](int node) {
    const std::vector<int>& ranks = ranks_of.at(node);
    return ranks[meetings[node]++ % ranks.size()];
  };
  for (int round = 0; round < count; ++round) {
    // Where sums must be left out, the rest are spread, so that a node's peers lie far apart.
    const int sum = circle > count ? round * circle / count : round % circle;
    for (int node = 0; node < circle; ++node) {
      int peer = (sum + circle - node) % circle;
      if (peer == node) peer = circle;
      if (node < peer && peer < nodes) rounds[round].emplace_back(next_rank(node), next_rank(peer));
    }
  }
  return rounds;
}

}  // namespace shoal::doctor
