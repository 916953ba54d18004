#pragma once

#include "optim/device_measure.h"
#include "optim/torch_group.h"
#include "side_stream.h"
#include "training/api.h"

namespace shoal::torch_binding {

// Gradients in a device's memory, which a side stream reduces while backward goes on. Nothing here
// waits for the device.
class DeviceGradients final : public training::GradientStore {
 public:
  // This rank's of each bucket, once that has been reduced. Other threads lock it to read.
  struct Slices {
    std::mutex mutex;
    std::vector<at::Tensor> by_bucket;
  };

  DeviceGradients(const training::Plan& plan, const TorchGroup& group, c10::Device device,
                  MeasureKernel kernel)
      : GradientStore(plan), group_(group), device_(device), kernel_(kernel), side_(device) {}

  // For the reducer, from a tensor that the current stream makes.
  [[nodiscard]] training::LocalGradient wrap(int parameter, at::Tensor flat) const;

  // Copies this rank's stored values to the host. It may outlive this object.
  [[nodiscard]] std::function<void(Output)> reader(int parameter) const;

  void grow() override;
  void reduce(int bucket, std::span<const training::LocalGradient> gradients, double factor,
              const std::function<void()>& on_progress) override;
  void abandon() override { group_.abort(); }

  // While the reducer is idle, these lend the gradients to the current stream and take them back.
  // The calls below go between them.
  void lend() const { reduced_.precede(); }
  void take_back() { returned_ = StreamMark(device_); }

  // This rank's piece of a gradient that exists.
  [[nodiscard]] at::Tensor piece(int parameter) const;
  // A row for each parameter, with its whole gradient's 2-norm and largest magnitude. Both may be
  // negated.
  [[nodiscard]] at::Tensor norms() const;
  [[nodiscard]] at::Tensor norm(int parameter, bool is_largest,
                                const training::GradientEdit& edit) const;
  void scale(int parameter, const at::Tensor& factor);
  // The product of those factors, if there are any.
  [[nodiscard]] const at::Tensor& factor(int parameter) const { return factors_[parameter]; }

 private:
  void measure() override;
  [[nodiscard]] at::Tensor pack(const training::Bucket& bucket,
                                std::span<const training::LocalGradient> gradients,
                                double factor) const;
  [[nodiscard]] at::Tensor stored(int parameter) const;
  [[nodiscard]] training::Range in_slice(int parameter) const;
  [[nodiscard]] at::Tensor scaled(int parameter, at::Tensor values, double factor) const;
  void settle(int parameter);

  const TorchGroup& group_;
  c10::Device device_;
  MeasureKernel kernel_;
  SideStream side_;
  StreamMark reduced_;
  StreamMark returned_;
  std::shared_ptr<Slices> slices_ = std::make_shared<Slices>();
  std::vector<at::Tensor> factors_;  // By parameter.
  at::Tensor norms_;
  std::vector<bool> has_norms_;  // Otherwise its row is zeros.
};

}  // namespace shoal::torch_binding
