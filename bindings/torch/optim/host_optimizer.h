#pragma once

#include "optim/optimizer.h"
#include "training/api.h"

namespace shoal::torch_binding {

// The route on which the host does the arithmetic. CPU parameters lie in the optimizer's memory.
class HostOptimizer : public TorchOptimizer {
 public:
  HostOptimizer(std::unique_ptr<training::Exchange> exchange, training::OptimizerOptions options,
                c10::Device device = c10::kCPU);

  training::StepResult step(const std::vector<kernels::UpdateSettings>& settings,
                            std::optional<double> max_norm);

  void begin_checkpoint(bool overwriting);
  void end_checkpoint();
  [[nodiscard]] at::Tensor state_piece(int index, training::Slot slot) const;

  [[nodiscard]] const training::Plan& plan() const override { return core_.plan(); }
  training::Optimizer& core() { return core_; }

 protected:
  void take(std::span<const training::ParameterShape> shapes,
            std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return core_.visible_weights(index); }
  [[nodiscard]] at::Tensor sharded_piece(int index) const override;
  training::LocalGradient wrap(int index, at::Tensor flat) override;
  at::Tensor find_norm(int index, bool is_largest) override;
  training::Reducer& reducer() override { return core_.reducer(); }

  // Around the use of a request, for a model that is not in the host's memory.
  virtual void fetch(bool /*is_step*/) {}
  virtual void give_back(bool /*has_updated*/) {}

  training::Optimizer core_;
};

}  // namespace shoal::torch_binding
