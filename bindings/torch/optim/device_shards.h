#pragma once

#include "optim/device_gradients.h"
#include "optim/device_weights.h"
#include "optim/shard_tensors.h"

namespace shoal::torch_binding {

// A rank's part of one parameter, as an update rule gets it. State that is not needed is undefined.
struct DevicePiece {
  int group;
  std::int64_t step;
  int parameter;
  std::size_t first_element;
  at::Tensor weights;
  at::Tensor gradient;
  std::array<at::Tensor, 4> state;  // The master and the moments, in the order of their Slots.
};

// Queues the update by `factor` times the gradients, unless `skip` is 1. Both are scalars.
using DeviceRule = std::function<void(std::span<const DevicePiece> pieces,
                                      std::span<const kernels::UpdateSettings> settings,
                                      const at::Tensor& factor, const at::Tensor& skip)>;

struct DeviceOptions {
  c10::Device device;
  c10::intrusive_ptr<c10d::ProcessGroup> group;  // Nothing else may use it.
  DeviceRule rule;
  MeasureKernel measure_kernel;
  bool pack_moments;
};

// Shards in a device's memory, where each rank has all the weights. Nothing in a step waits for the
// device.
//
// The vendor's library checks nothing: ranks that make different calls hang, or add one bucket to
// another. So it gets only calls that the hosts have agreed on. Whether a gradient is finite is all
// that the host cannot know in time. The device decides, and the host reads that a step late.
class DeviceShards final : public training::Shards, public ShardTensors {
 public:
  DeviceShards(const training::Plan& plan, DeviceOptions options)
      : plan_(plan), options_(std::move(options)) {}

  training::GradientStore& gradients() override { return gradients_; }
  [[nodiscard]] training::Pacing pacing() const override { return {256 * mib, group_.size() > 1}; }
  [[nodiscard]] bool is_late() const override { return true; }
  [[nodiscard]] bool packs_moments() const override { return options_.pack_moments; }
  void grow(std::size_t bytes) override;
  [[nodiscard]] training::ShardServer::Reader reader(int parameter) const override;
  void measure(std::span<const training::LocalParameter> locals) override;
  void clip(std::optional<double> max_norm) override;
  void update(std::span<const training::Update> updates,
              std::span<const kernels::UpdateSettings> settings) override;
  void publish(std::span<const int> buckets) override;
  training::Outcome outcome() override;
  void settle(training::Exchange& exchange, std::span<const training::Update> trained) override;
  void publish_all(training::Exchange& exchange) override;

  void take(std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return weights_.memory_of(index); }
  [[nodiscard]] at::Tensor weights_piece(int index) const override { return weights_.piece(index); }
  at::Tensor state_piece(int index, training::Slot slot, bool is_needed) override;
  void pack_moment(int index, training::Slot slot, Input values) override;
  training::LocalGradient wrap(int index, at::Tensor flat) override {
    return gradients_.wrap(index, std::move(flat));
  }
  at::Tensor norm(int index, bool is_largest, const training::GradientEdit& edit) override;
  bool scale_on_device(int index, const at::Tensor& factor, training::Reducer& reducer) override;
  [[nodiscard]] at::Tensor factor_on_device(int index) const override {
    return gradients_.factor(index);
  }
  void synchronize() override;
  void stage(Locals& locals, const training::StepGuard& guard) override;
  [[nodiscard]] std::optional<at::Tensor> next_loss_scale() const override { return next_scale_; }

 private:
  // One parameter's, made on first use. The shard server reads it under the lock.
  struct State {
    std::mutex mutex;
    std::array<at::Tensor, 4> slots;
  };

  [[nodiscard]] at::Tensor weights_of(const training::Update& update) const;
  [[nodiscard]] at::TensorOptions wide_options(int parameter) const;
  [[nodiscard]] std::vector<at::Tensor> digests() const;

  const training::Plan& plan_;
  DeviceOptions options_;
  TorchGroup group_{options_.group};
  DeviceWeights weights_{plan_};
  DeviceGradients gradients_{plan_, group_, options_.device, options_.measure_kernel};
  std::vector<std::shared_ptr<State>> state_;
  int taken_buckets_ = 0;
  const training::StepGuard* guard_ = nullptr;

  // Of the last step: scalars on the device, and their copy on its way to the host.
  at::Tensor norm_;
  at::Tensor factor_;
  at::Tensor skip_;
  std::vector<at::Tensor> findings_;
  std::optional<at::Tensor> next_scale_;
  at::Tensor report_;
  StreamMark reported_;
};

}  // namespace shoal::torch_binding
