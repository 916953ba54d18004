#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "inference/cache.h"
#include "inference/memory.h"
#include "inference/thread_team.h"
#include "kernels/transformer/token.h"

namespace shoal::inference {

// Where a token is in the cache.
struct Place {
  std::size_t sequence;
  std::size_t index;
};

// Causal attention over a cache. A *task* is one key/value head with all its query heads, for a run
// of tokens. When tasks are too few for the threads, each is cut into *parts* along the context.
class Attention {
 public:
  struct Call {
    const Cache& cache;
    std::size_t layer;
    // In order. Their keys and values are already in the cache.
    std::span<const Place> tokens;
    // Each token's query heads, `stride` apart.
    const float* queries;
    std::size_t stride;
    // By sequence and index, with zeros for padding. Null if there is none.
    const std::uint8_t* mask;
    std::size_t mask_stride;
    float scale;
    // How many positions a token sees, with its own, or 0 for all.
    std::size_t window;
  };

  // `group_sizes` says how many query heads in turn use each key/value head.
  Attention(std::span<const std::size_t> group_sizes, std::size_t head_size);

  [[nodiscard]] std::size_t heads() const { return group_starts_.back(); }

  void run(ThreadTeam& team, const Call& call);

  // The token's result from the last run. Call it once for each token, on any thread.
  const float* result(std::size_t token);

 private:
  struct Task {
    Range tokens;
    std::size_t group;
  };

  void plan(const Call& call, std::size_t threads);
  void perform(const Call& call, const Task& task, std::size_t part, std::byte* room);

  [[nodiscard]] std::size_t slot(std::size_t part, std::size_t token, std::size_t head) const {
    return (part * tokens_ + token) * heads() + head;
  }

  std::vector<std::size_t> group_starts_{0};
  std::size_t head_size_;
  std::size_t run_length_;

  std::vector<Task> tasks_;
  std::size_t tokens_ = 0;
  std::size_t parts_ = 1;
  std::size_t longest_ = 0;
  std::size_t most_queries_ = 0;
  std::size_t room_bytes_ = 0;
  // By slot. The outputs are not yet divided by the totals.
  std::vector<kernels::Softmax> softmaxes_;
  float* outputs_ = nullptr;
  Scratch outputs_memory_;
  Scratch rooms_;
};

}  // namespace shoal::inference
