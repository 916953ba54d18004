#pragma once

#include <cstdint>
#include <mutex>
#include <span>

#include "inference/linear.h"
#include "inference/memory.h"
#include "inference/thread_team.h"
#include "kernels/matmul/product.h"
#include "shoal/communicator.h"

namespace shoal::inference {

// One rank's means of running its part of a model: its peers, its threads and its memory.
class Executor {
 public:
  // `comm` is null for a model that is not split. `check_interrupt` may throw to end a long call.
  Executor(Communicator* comm, Launcher launch, std::function<void()> check_interrupt);

  Matrix pack(const kernels::StridedFloats& source, std::size_t rows, std::size_t columns,
              kernels::WeightType type);

  // Every rank's value, by rank.
  std::vector<std::uint64_t> share(std::uint64_t value);

  // Gives `body` the threads. Calls from several threads take turns.
  void work(const std::function<void(ThreadTeam&)>& body);

  // The rest are for the body of work(). All ranks must call those that join the ranks' parts.

  void apply(ThreadTeam& team, const Linear& linear, const float* in, std::size_t tokens,
             float* out);
  // The same for any floats. A few tokens are widened at a time, so that they stay in the cache.
  void apply(ThreadTeam& team, const Linear& linear, Input in, Output out);
  void look_up(ThreadTeam& team, const Linear& table, std::span<const std::int64_t> ids,
               float* out);

  // Room for the inputs of `linear`, until the next call.
  kernels::Inputs inputs_for(const Linear& linear, std::size_t tokens);
  // As apply(), from inputs that are prepared.
  void finish(ThreadTeam& team, const Linear& linear, const kernels::Inputs& inputs, float* out);

  void check_interrupt() const { check_interrupt_(); }

 private:
  void apply_by_tokens(ThreadTeam& team, const Linear& linear, Input in, Output out);
  void gather(const Linear& linear, const float* mine, std::size_t tokens, float* out);

  Communicator* comm_;
  Launcher launch_;
  std::function<void()> check_interrupt_;
  std::mutex mutex_;
  Arena arena_;
  Scratch inputs_;
  Scratch wide_;
  Scratch part_;
  Scratch parts_;
};

// The most tokens that are worked on at once, which bounds the working memory.
inline constexpr std::size_t most_tokens = 516;

// Floats to leave between the outputs of tokens, lest they all fall in one set of the L1 cache.
inline constexpr std::size_t row_gap = cache_line / sizeof(float);

// Sets the outputs `rows` of each token, whose outputs are `stride` apart.
void multiply_rows(const Linear& linear, Range rows, const kernels::Inputs& inputs, float* out,
                   std::size_t stride);

// Throws unless each of `values` is from 0 to `limit` - 1.
void check_indices(std::span<const std::int64_t> values, std::size_t limit, const char* what);

}  // namespace shoal::inference
