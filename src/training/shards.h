// What the step asks of the place where the tensors live: the host, a device, or both.

#pragma once

#include <cmath>
#include <optional>

#include "kernels/optim/update.h"
#include "training/reducer.h"
#include "training/shard_server.h"

namespace shoal::training {

// A parameter that this rank updates whole, as it stands at a step.
struct LocalParameter {
  int parameter;
  Output weights;
  bool has_gradient;
  Input gradient;
  double norm_weight;             // 1 over the number of ranks that hold the same elements.
  const void* tensors = nullptr;  // Whatever else the caller's own Shards need.
};

// One parameter's part in a step.
struct Update {
  int parameter;
  int group;                    // Which of the step's settings apply.
  std::int64_t step;            // Counting this one.
  const LocalParameter* local;  // Null for a sharded parameter.
};

// What ranks hold differently, and should not.
struct Divergence {
  int rank;                   // One that differs from rank 0.
  std::optional<int> bucket;  // Of weights. With none, it is the gradients' scale.
};

struct Outcome {
  double norm = 0;  // Before clipping.
  double clip_factor = 1;
  bool skipped = false;
  std::optional<Divergence> divergence{};
};

// What a rank's program has done to its weights since the last step.
struct WeightChanges {
  bool has_edits = false;
  bool has_forked = false;
};

// A rank's shards of the weights, the gradients and the state. Optimizer calls the methods in the
// order below, on all ranks alike, so they may make collective calls.
class Shards {
 public:
  virtual ~Shards() = default;

  virtual GradientStore& gradients() = 0;
  [[nodiscard]] virtual Pacing pacing() const { return {}; }
  // Whether a step returns before its outcome is known.
  [[nodiscard]] virtual bool is_late() const { return false; }
  [[nodiscard]] virtual bool packs_moments() const { return false; }

  // Makes room for the parameters that the plan has gained, whose weights take `bytes`.
  virtual void grow(std::size_t bytes) = 0;
  // Reads this rank's pieces of a parameter. It may outlive this object.
  [[nodiscard]] virtual ShardServer::Reader reader(int parameter) const = 0;

  // Not collective.
  virtual WeightChanges find_changes() { return {}; }
  // `anywhere` is what any rank has found. With `overwriting`, edits are dropped.
  virtual void adopt_changes(Exchange& /*exchange*/, WeightChanges /*anywhere*/,
                             bool /*overwriting*/) {}

  // Finds the norm of the whole gradient.
  virtual void measure(std::span<const LocalParameter> locals) = 0;
  // Settles the factor for the gradients, and whether the step is skipped.
  virtual void clip(std::optional<double> max_norm) = 0;
  // Changes nothing if the step is skipped. It may still be running when it returns.
  virtual void update(std::span<const Update> updates,
                      std::span<const kernels::UpdateSettings> settings) = 0;
  // Gives all ranks these buckets' new weights.
  virtual void publish(std::span<const int> buckets) = 0;
  // Waits for the last step if it is late. Not collective.
  virtual Outcome outcome() = 0;

  // Makes the weights and the masters of `trained` exact, to be saved.
  virtual void settle(Exchange& /*exchange*/, std::span<const Update> /*trained*/) {}
  // Gives all ranks the weights, after each has overwritten its pieces.
  virtual void publish_all(Exchange& /*exchange*/) {}
};

// For shards whose arithmetic the host sees at once.
class ClippedOnHost : public Shards {
 public:
  void clip(std::optional<double> max_norm) final {
    outcome_ = {.norm = std::sqrt(squares_), .skipped = !std::isfinite(squares_)};
    if (max_norm) outcome_.clip_factor = std::min(1.0, *max_norm / (outcome_.norm + clip_epsilon));
  }

  Outcome outcome() final { return outcome_; }

  // As in torch's clip_grad_norm_.
  static constexpr double clip_epsilon = 1e-6;

 protected:
  double squares_ = 0;  // Of the whole gradient, as measure() leaves it.
  Outcome outcome_;
};

}  // namespace shoal::training
