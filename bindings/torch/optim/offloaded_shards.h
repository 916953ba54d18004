#pragma once

#include "optim/device_weights.h"
#include "optim/host_tensors.h"
#include "side_stream.h"

namespace shoal::torch_binding {

// The host's shards, for a model that runs on a device. Gradients go to pinned memory on a side
// stream while backward goes on, and each bucket's weights go back while the next is updated.
//
// The node's shared weights are not pinned, since torch has no call for that which every device
// takes. They pass through torch's pinned buffers, so no copy is in flight when a peer next writes.
class OffloadedShards final : public HostTensors {
 public:
  OffloadedShards(training::Exchange& exchange, const training::Plan& plan,
                  training::HostOptions options, c10::Device device);

  void take(std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return weights_.memory_of(index); }
  training::LocalGradient wrap(int index, at::Tensor flat) override;
  at::Tensor norm(int index, bool is_largest, const training::GradientEdit& edit) override;
  void stage(Locals& locals, const training::StepGuard& guard) override;
  void unstage(Locals& locals, bool has_updated) override;

 private:
  [[nodiscard]] at::Tensor pinned_like(const at::Tensor& flat) const;
  [[nodiscard]] at::Tensor start_fetching(const at::Tensor& flat) const;
  void fetch_edits();
  void send(int bucket);

  c10::Device device_;
  SideStream side_{device_};
  DeviceWeights weights_{plan_};
  // Of each bucket when the host last had the same weights. Undefined while it has an edit to
  // adopt.
  std::vector<at::Tensor> digests_;
};

}  // namespace shoal::torch_binding
