#pragma once

#include "optim/device_gradients.h"
#include "optim/device_weights.h"
#include "optim/optimizer.h"
#include "training/api.h"

namespace shoal::torch_binding {

// The route on which a device does the arithmetic. Each rank has all the weights there. The state
// is the caller's, who runs the update between begin_step() and end_step().
class DeviceOptimizer final : public TorchOptimizer {
 public:
  struct Update {
    int parameter;
    std::int64_t step;
    at::Tensor weights;
    at::Tensor gradient;
  };

  struct Step {
    std::vector<Update> updates;
    at::Tensor norms;  // As DeviceGradients has them. Local parameters' are zeros.
    double scale_if_finite;
    double scale_if_skipped;
  };

  // `exchange` and `group` have the same ranks, and nothing else uses either.
  DeviceOptimizer(std::unique_ptr<training::Exchange> exchange,
                  c10::intrusive_ptr<c10d::ProcessGroup> group, c10::Device device,
                  bool packs_moments);

  Step begin_step(const std::vector<kernels::UpdateSettings>& settings,
                  std::optional<double> max_norm);
  void end_step();
  void measure_with(MeasureKernel kernel) { gradients_.measure_with(kernel); }

  void begin_checkpoint();
  // Shows every rank's piece of the weights to all.
  void end_checkpoint();

  // Every rank's `mine`, as rows. Collective, and only within a step or a checkpoint.
  at::Tensor gather(const at::Tensor& mine);
  // For each bucket, an int64 that differs between ranks whose weights do.
  [[nodiscard]] std::vector<at::Tensor> fingerprints() const;
  void refuse_unequal_bucket(int bucket, int rank);

  void scale_by(int index, const at::Tensor& factor) override;

  [[nodiscard]] const training::Plan& plan() const override { return plan_; }
  training::DeviceSteps& core() { return core_; }

 private:
  void take(std::span<const training::ParameterShape> shapes,
            std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return weights_.memory_of(index); }
  [[nodiscard]] at::Tensor sharded_piece(int index) const override { return weights_.piece(index); }
  training::LocalGradient wrap(int index, at::Tensor flat) override {
    return gradients_.wrap(index, std::move(flat));
  }
  at::Tensor find_norm(int index, bool is_largest) override;
  training::Reducer& reducer() override { return core_.reducer(); }

  TorchGroup group_;
  training::Plan plan_{group_.rank(), group_.size()};
  DeviceWeights weights_{plan_};
  DeviceGradients gradients_{plan_, group_, device_};
  training::StepOrders orders_{};
  training::DeviceSteps core_;
};

}  // namespace shoal::torch_binding
