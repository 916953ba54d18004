#pragma once

#include "optim/gradient_link.h"

namespace shoal::torch_binding {

// training::Optimizer on torch's tensors.
class TorchOptimizer {
 public:
  // The Shards must also be ShardTensors, unless no parameter will be added.
  TorchOptimizer(training::Groups groups, const training::Optimizer::MakeShards& make_shards,
                 c10::Device device, MakeWrapper make_wrapper);
  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;
  ~TorchOptimizer() { link_->retire(); }

  void add(std::vector<ParameterSpec> specs);

  // For a local parameter whose weights and gradient are inside other tensors. Holds for one step.
  void set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient);

  void step(const std::vector<kernels::UpdateSettings>& settings, std::optional<double> max_norm);
  void begin_checkpoint(bool overwriting);
  void end_checkpoint();
  void agree_on_state(std::uint64_t digest);

  // A flat view of this rank's piece of a parameter.
  [[nodiscard]] at::Tensor weights_piece(int index) const;
  // A flat copy of a slot on the host: of every rank's piece, or of this rank's. Not collective.
  at::Tensor read_state(int index, training::Slot slot, bool is_whole);

  training::Optimizer& core() { return core_; }
  ShardTensors& tensors() { return *tensors_; }
  GradientLink& link() { return *link_; }

 private:
  struct Parameter : ParameterSpec {
    std::optional<at::Tensor> local_gradient{};  // From set_local; undefined for "it has none".
  };

  [[nodiscard]] bool owns(int index) const;
  training::StepRequest prepare(Locals& locals, bool with_gradients);

  c10::Device device_;
  training::Optimizer core_;
  ShardTensors* tensors_ = dynamic_cast<ShardTensors*>(&core_.shards());
  std::shared_ptr<GradientLink> link_;
  std::vector<Parameter> parameters_;
  std::vector<int> groups_;
};

}  // namespace shoal::torch_binding
