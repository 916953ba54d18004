#pragma once

#include <ATen/core/Tensor.h>

#include "optim/parameter.h"
#include "training/api.h"

namespace shoal::torch_binding {

// Some elements of a flat tensor.
inline at::Tensor part_of(const at::Tensor& flat, training::Range range) {
  return flat.narrow(0, static_cast<std::int64_t>(range.first),
                     static_cast<std::int64_t>(range.count()));
}

// All the weights of a plan in a device's memory, one flat tensor for each bucket.
class DeviceWeights {
 public:
  explicit DeviceWeights(const training::Plan& plan) : plan_(plan) {}

  // Moves the sharded ones of the plan's newest parameters to their places.
  void take(std::span<const ParameterSpec> specs);

  [[nodiscard]] const at::Tensor& bucket(int bucket) const { return buckets_[bucket]; }
  [[nodiscard]] Output memory_of(int parameter) const;
  [[nodiscard]] at::Tensor piece(int parameter) const;

 private:
  // Copies a parameter's values to its place, and returns that with a Storage of its own.
  at::Tensor place(int parameter, const at::Tensor& flat);

  const training::Plan& plan_;
  std::vector<at::Tensor> buckets_;
};

}  // namespace shoal::torch_binding
