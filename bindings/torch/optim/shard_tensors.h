#pragma once

#include "optim/parameter.h"
#include "training/api.h"

namespace shoal::torch_binding {

// The parameters that a rank updates whole, for one step or checkpoint.
struct Locals {
  struct Tensors {
    at::Tensor weights;  // Both are flat.
    at::Tensor gradient;
    at::Tensor on_device{};  // The weights, if those above are the host's copy.
  };

  std::vector<training::LocalParameter> arrays;
  std::vector<Tensors> tensors;
};

// The side of training::Shards that faces torch.
class ShardTensors {
 public:
  virtual ~ShardTensors() = default;

  // Moves the sharded ones of the plan's newest parameters into the optimizer's memory, with rank
  // 0's values. Collective.
  virtual void take(std::span<const ParameterSpec> specs) = 0;
  // Where the model has a sharded parameter, and this rank's piece as the optimizer writes it.
  [[nodiscard]] virtual Output memory_of(int index) const = 0;
  [[nodiscard]] virtual at::Tensor weights_piece(int index) const = 0;

  // A flat view. Unless it `is_needed`, state that does not exist yet is shown as repeated zeros.
  virtual at::Tensor state_piece(int index, training::Slot slot, bool is_needed) = 0;
  // Sets a moment that is kept in 8 bits, from the host's memory.
  virtual void pack_moment(int index, training::Slot slot, Input values) = 0;

  // For the reducer. `flat` is the optimizer's to keep.
  virtual training::LocalGradient wrap(int index, at::Tensor flat) = 0;
  // The calls below need the reducer to be idle. Norms and factors are float64 scalars.
  virtual at::Tensor norm(int index, bool is_largest, const training::GradientEdit& edit) = 0;
  // Returns false if the factor is to be applied as a number.
  virtual bool scale_on_device(int /*index*/, const at::Tensor& /*factor*/,
                               training::Reducer& /*reducer*/) {
    return false;
  }
  // What the gradient has been multiplied by in that way, if anything.
  [[nodiscard]] virtual at::Tensor factor_on_device(int /*index*/) const { return {}; }
  // Returns when this rank's calls so far have ended, and so have been joined by all.
  virtual void synchronize() {}

  // Around a step or a checkpoint.
  virtual void stage(Locals& /*locals*/, const training::StepGuard& /*guard*/) {}
  virtual void unstage(Locals& /*locals*/, bool /*has_updated*/) {}

  // The loss scale after a step that is not committed, if it may have changed.
  [[nodiscard]] virtual std::optional<at::Tensor> next_loss_scale() const { return std::nullopt; }
};

}  // namespace shoal::torch_binding
