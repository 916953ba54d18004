#pragma once

#include <bit>

#include "collectives/call.h"
#include "kernels/reduce/reduce.h"
#include "transport/rank_map.h"

namespace shoal {

// A reduction as one within each node, whose result has the call's type and crosses the network,
// and one across the nodes, in their order.
struct TwoStages {
  TwoStages(const Call& call, const RankMap& rank_map)
      : type(call.type), within(call.reduction), across(call.reduction.op) {
    if (across == ReduceOp::premul_sum) across = ReduceOp::sum;
    if (across != ReduceOp::avg) return;
    within = ReduceOp::sum;
    divisor = rank_map.size();
    // A node's sum might overflow where the mean does not. Scaling by a power of two loses nothing.
    if ((type == DataType::float16 || type == DataType::complex32) && rank_map.largest_node() > 1) {
      within = Reduction::premul_sum(1.0 / std::bit_ceil<unsigned>(rank_map.largest_node()));
      divisor *= within.factor;
    }
  }

  // The exact mean of integers needs each rank's own values.
  static bool can_do(const Call& call) {
    return call.reduction.op != ReduceOp::avg || call.type > DataType::int64;
  }

  // Whether a node of `ranks` has anything to do in the first stage.
  [[nodiscard]] bool is_needed_within(int ranks) const {
    return ranks > 1 || within.op == ReduceOp::premul_sum;
  }

  void finish(std::span<const std::byte* const> of_nodes, Output output) const {
    if (output.count == 0) return;
    kernels::reduce({type, across, of_nodes, {}, {&output.data, 1}, output.count, divisor});
  }

  DataType type;
  Reduction within;
  ReduceOp across;
  double divisor = 0;
};

}  // namespace shoal
