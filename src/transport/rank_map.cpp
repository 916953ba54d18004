#include "transport/rank_map.h"

#include <algorithm>
#include <format>
#include <map>

namespace shoal {

RankMap::RankMap(std::string group_name, int rank, std::span<const int> labels,
                 std::vector<int> outer_ranks)
    : group_name_(std::move(group_name)),
      rank_(rank),
      outer_ranks_(std::move(outer_ranks)),
      places_(labels.size()) {
  std::map<int, int> numbers;
  for (const int label : labels) {
    line_.push_back(static_cast<int>(nodes_.size()));
    nodes_.push_back(numbers.emplace(label, numbers.size()).first->second);
  }
  std::ranges::stable_sort(line_, {}, [&](int member) { return nodes_[member]; });
  for (int place = 0; place < size(); ++place) {
    places_[line_[place]] = place;
    if (nodes_[line_[place]] == std::ssize(starts_)) starts_.push_back(place);
  }
  starts_.push_back(size());
  smallest_node_ = size();
  for (int node = 0; node < nodes(); ++node) {
    smallest_node_ = std::min(smallest_node_, count_on(node));
    largest_node_ = std::max(largest_node_, count_on(node));
  }
}

std::string RankMap::name_of(int rank) const {
  if (outer_rank(rank) == rank) return std::format("rank {}", rank);
  return std::format("rank {} (global rank {})", rank, outer_rank(rank));
}

}  // namespace shoal
