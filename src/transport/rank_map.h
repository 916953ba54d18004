#pragma once

#include <span>
#include <string>
#include <vector>

namespace shoal {

// Who is in a group, and on which node. Nodes are numbered in the order of their lowest ranks. A
// node's members are in rank order, and the first is its leader.
class RankMap {
 public:
  // Ranks with equal `labels` share a node. `outer_ranks` gives each rank's number in the outermost
  // group, or is empty if this is it.
  RankMap(std::string group_name, int rank, std::span<const int> labels,
          std::vector<int> outer_ranks = {});

  [[nodiscard]] const std::string& group_name() const { return group_name_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(line_.size()); }
  [[nodiscard]] int outer_rank(int rank) const {
    return outer_ranks_.empty() ? rank : outer_ranks_[rank];
  }
  // "rank 1", or "rank 1 (global rank 5)".
  [[nodiscard]] std::string name_of(int rank) const;

  [[nodiscard]] int nodes() const { return static_cast<int>(starts_.size()) - 1; }
  [[nodiscard]] int node() const { return node_of(rank_); }
  [[nodiscard]] int node_of(int rank) const { return nodes_[rank]; }
  [[nodiscard]] bool is_local(int rank) const { return node_of(rank) == node(); }
  // The node that is `steps` further round the ring of nodes, for |steps| <= nodes().
  [[nodiscard]] int node_at(int steps) const { return (node() + nodes() + steps) % nodes(); }

  [[nodiscard]] std::span<const int> members(int node) const {
    return std::span(line_).subspan(starts_[node], starts_[node + 1] - starts_[node]);
  }
  [[nodiscard]] int count_on(int node) const { return starts_[node + 1] - starts_[node]; }
  [[nodiscard]] int leader(int node) const { return line_[starts_[node]]; }
  [[nodiscard]] int local_rank(int rank) const { return places_[rank] - starts_[node_of(rank)]; }
  [[nodiscard]] int largest_node() const { return largest_node_; }

  // A node sees all ranks in a queue: its own members, then those of the next node, and so on
  // round the ring. It deals the queue out to its members like cards, and each member carries its
  // node's traffic with the ranks that it was dealt. With nodes of one size, those are the ranks
  // with its own local rank.
  [[nodiscard]] int in_queue(int node, int position) const {
    return line_[(starts_[node] + position) % size()];
  }
  // The most ranks that any rank is dealt, itself included.
  [[nodiscard]] int most_waves() const { return (size() + smallest_node_ - 1) / smallest_node_; }
  [[nodiscard]] int carrier(int node, int rank) const {
    return members(node)[(places_[rank] - starts_[node] + size()) % size() % count_on(node)];
  }

 private:
  std::string group_name_;
  int rank_;
  std::vector<int> outer_ranks_;
  std::vector<int> nodes_;   // By rank.
  std::vector<int> line_;    // The ranks, node after node.
  std::vector<int> places_;  // Where each rank is in the line.
  std::vector<int> starts_;  // Where each node starts in the line, and where the line ends.
  int smallest_node_ = 0;
  int largest_node_ = 0;
};

}  // namespace shoal
