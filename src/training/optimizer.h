#pragma once

#include <functional>
#include <optional>

#include "training/groups.h"
#include "training/shards.h"
#include "training/step_guard.h"

namespace shoal::training {

// How far a parameter has been trained.
struct Progress {
  bool operator==(const Progress&) const = default;

  // Its updates, counted anew when its moments start. From the first on, a master is kept.
  std::int64_t steps = 0;
  bool has_moments = false;  // SGD has none until it is given momentum.
};

struct StepRequest {
  std::span<const kernels::UpdateSettings> settings;
  std::span<const int> groups;  // For each parameter, the index of its settings.
  std::span<const LocalParameter> locals;
  std::optional<double> max_norm;
  int rebound_parameter = -1;  // One that the model no longer keeps in the optimizer's memory.
};

// The step of ZeRO: data-parallel training in which each rank keeps and updates one piece of every
// parameter. Where the tensors live, and which rule updates them, is up to the Shards.
//
// Its methods are collective unless they say otherwise. One thread at a time may use it.
class Optimizer {
 public:
  using MakeShards = std::function<std::unique_ptr<Shards>(Exchange&, const Plan&)>;

  Optimizer(Groups groups, const MakeShards& make_shards, std::function<void()> check_interrupt);

  void add(std::span<const ParameterShape> shapes);

  // Agree, measure, clip, update, publish, commit. A late step is committed by the next call.
  // Returns the parameters that it may have changed.
  std::vector<int> step(const StepRequest& request);

  // Commits the last step, and returns its outcome once. Not collective.
  std::optional<Outcome> take_outcome();
  // Throws, once, if the last step that was committed showed the ranks to differ.
  void require_no_divergence();

  // Brings the weights and the masters up to date, to be saved. With `overwriting` the caller is
  // about to replace them all, and follows with end_checkpoint(). Neither needs the ranks to be at
  // the same place in a step, so a signal handler may call them, even from a wait of step().
  void begin_checkpoint(const StepRequest& request, bool overwriting);
  void end_checkpoint();

  // Throws unless all ranks are about to make the edit of the state that has this digest.
  void agree_on_state(std::uint64_t digest);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  Shards& shards() { return *shards_; }
  Reducer& reducer() { return reducer_; }
  [[nodiscard]] const std::shared_ptr<ShardServer>& server() const { return server_; }
  [[nodiscard]] const Groups& groups() const { return groups_; }

  // Both are as of the last step that was committed.
  std::vector<Progress> progress;
  StepGuard guard;

 private:
  Intent intent_to(Intent::Kind kind, const StepRequest& request);
  void commit();

  Groups groups_;
  Plan plan_;
  std::unique_ptr<Shards> shards_;
  std::shared_ptr<ShardServer> server_;
  // Of a step that is not committed: what its parameters reach unless it is skipped.
  std::optional<std::vector<std::pair<int, Progress>>> uncommitted_;
  std::optional<Outcome> outcome_;
  std::optional<Divergence> divergence_;
  Reducer reducer_;
};

}  // namespace shoal::training
