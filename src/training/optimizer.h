#pragma once

#include <functional>
#include <optional>

#include "base/parallel.h"
#include "training/gradients.h"
#include "training/step.h"
#include "training/step_guard.h"
#include "training/weights.h"

namespace shoal::training {

struct OptimizerOptions {
  ParallelFor parallel_for;
  std::function<void()> check_interrupt;
  bool share_weights = true;
  WireFormat wire = WireFormat::exact;  // For gradients and weights, if the exchange has a cluster.
  bool pack_moments = false;            // Adam's, in 8 bits. Not for float64 weights.
  // For a model that runs on a device: called when a bucket's settled weights are new and whole.
  std::function<void(int bucket)> send_to_device{};
};

// ZeRO stage 2: data-parallel training in which each rank keeps and updates one piece of every
// parameter. Everything that returns no array is collective. One thread at a time may use this
// class.
class Optimizer {
 public:
  Optimizer(std::unique_ptr<Exchange> exchange, OptimizerOptions options);

  // `values` has each parameter's elements, of which rank 0's become everyone's. Those of a local
  // parameter are ignored.
  void add(std::span<const ParameterShape> shapes, std::span<const Input> values);

  StepResult step(const StepRequest& request);

  // Brings the settled weights and the masters up to date, to be saved. With `overwriting` the
  // caller is about to replace them all, so edits are dropped. Follow with end_checkpoint().
  // A narrow wire starts afresh from the exact weights, so a checkpoint needs none of its state.
  void begin_checkpoint(const StepRequest& request, bool overwriting);
  // Shows every rank's piece of the settled weights to all.
  void end_checkpoint();

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const State& state() const { return state_; }
  Reducer& reducer() { return reducer_; }
  // Of the whole gradient, once this rank's passes have been reduced. Not collective.
  kernels::Magnitude magnitude(int parameter) {
    return gradients_.magnitude(parameter, reducer_.await_magnitude(parameter));
  }

  // All of a sharded parameter, for the model to use, and what keeps it mapped.
  [[nodiscard]] Output visible_weights(int parameter) const;
  [[nodiscard]] std::shared_ptr<void> weights_owner(int parameter) const;
  // This rank's piece of a sharded parameter, as the optimizer writes it.
  [[nodiscard]] Output settled_piece(int parameter) const;
  // All of a bucket, in each of those two views.
  [[nodiscard]] Output visible_bucket(int bucket) const;
  [[nodiscard]] Output settled_bucket(int bucket) const;
  [[nodiscard]] bool weights_are_shared() const;

  // How many updates each parameter has had, as next_step() counts them.
  std::vector<std::int64_t> steps;
  StepGuard guard;

 private:
  struct Update {
    const kernels::UpdateSettings* settings;
    kernels::UpdateArgs args;
    int parameter;
  };

  // A device runs far behind the host that feeds it, and would starve if backward paused early.
  static constexpr Pacing offloaded_pacing{2048 * mib};

  [[nodiscard]] bool is_offloaded() const { return static_cast<bool>(options_.send_to_device); }
  [[nodiscard]] WeightBlock& block_of(int parameter) const;
  [[nodiscard]] Range bytes_of(int parameter, Range elements) const;
  [[nodiscard]] Update prepare(int parameter, const kernels::UpdateSettings& settings,
                               Output weights, Input gradient, double factor) const;
  std::vector<Intent> meet(Intent intent, bool overwriting);
  void adopt_edits();
  [[nodiscard]] double local_squares(std::span<const LocalParameter> locals) const;
  void run(std::span<const Update> updates) const;
  void publish(const std::function<bool(int)>& has_changed);
  void publish_exactly(int bucket);
  void run_while_publishing(std::span<const Update> updates);
  void await_node();
  void restart_wire(int first_bucket = 0);

  std::unique_ptr<Exchange> exchange_;
  OptimizerOptions options_;
  Plan plan_;
  State state_;
  std::vector<std::shared_ptr<WeightBlock>> blocks_;
  std::vector<int> block_index_;  // For each bucket.
  std::optional<NarrowWire> wire_;
  ShardedGradients gradients_{*exchange_, plan_, state_, wire_,
                              is_offloaded() ? options_.parallel_for : nullptr};
  Reducer reducer_{*exchange_, plan_, gradients_, is_offloaded() ? offloaded_pacing : Pacing(),
                   options_.check_interrupt};
};

}  // namespace shoal::training
