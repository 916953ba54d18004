#pragma once

#include "optim/device_weights.h"
#include "optim/host_optimizer.h"
#include "side_stream.h"

namespace shoal::torch_binding {

// The host's route, for a model that runs on a device. Gradients go to pinned memory on a side
// stream while backward goes on, and each bucket's weights go back while the next is updated.
//
// The node's shared weights are not pinned, since torch has no call for that which every device
// takes. They pass through torch's pinned buffers, so no copy is in flight when a peer next writes.
class OffloadedOptimizer final : public HostOptimizer {
 public:
  OffloadedOptimizer(std::unique_ptr<training::Exchange> exchange,
                     training::OptimizerOptions options, c10::Device device);

 private:
  void take(std::span<const training::ParameterShape> shapes,
            std::span<const ParameterSpec> specs) override;
  [[nodiscard]] Output memory_of(int index) const override { return weights_.memory_of(index); }
  training::LocalGradient wrap(int index, at::Tensor flat) override;
  void fetch(bool is_step) override;
  void give_back(bool has_updated) override;

  [[nodiscard]] at::Tensor pinned_like(const at::Tensor& flat) const;
  [[nodiscard]] at::Tensor start_fetching(const at::Tensor& flat) const;
  [[nodiscard]] at::Tensor fingerprint(int bucket) const;
  void fetch_edits();
  void send(int bucket);

  SideStream side_{device_};
  DeviceWeights weights_{plan()};
  // Of each bucket when the host last had the same weights. Undefined while it has an edit to
  // adopt.
  std::vector<at::Tensor> fingerprints_;
  std::vector<std::pair<int, at::Tensor>> local_weights_;  // The host's copies, for one request.
};

}  // namespace shoal::torch_binding
