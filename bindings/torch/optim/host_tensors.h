#pragma once

#include "optim/shard_tensors.h"

namespace shoal::torch_binding {

// CPU parameters, which lie in the optimizer's memory.
class HostTensors : public training::HostShards, public ShardTensors {
 public:
  using HostShards::HostShards;

  void take(std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return visible_weights(index); }
  [[nodiscard]] at::Tensor weights_piece(int index) const final;
  at::Tensor state_piece(int index, training::Slot slot, bool is_needed) final;
  void pack_moment(int index, training::Slot slot, Input values) final;
  training::LocalGradient wrap(int index, at::Tensor flat) override;
  at::Tensor norm(int index, bool is_largest, const training::GradientEdit& edit) override;
};

}  // namespace shoal::torch_binding
