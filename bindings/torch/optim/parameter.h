#pragma once

#include <ATen/core/Tensor.h>

#include "shoal/array.h"

namespace shoal::torch_binding {

struct ParameterSpec {
  // A flat view of a tensor of the parameter's shape, or a copy if it is laid out in another way.
  [[nodiscard]] at::Tensor flattened(const at::Tensor& like) const;
  // The same for a gradient of any layout, in the parameter's type or its wide type.
  [[nodiscard]] at::Tensor dense_gradient(const at::Tensor& gradient) const;
  // A hash of what must be the same on all ranks, beside the type and the count.
  [[nodiscard]] std::uint64_t form() const;
  // Whether the tensor is dense in `dim_order`, on `device`, with this type and count.
  [[nodiscard]] bool is_like(c10::Device device, DataType type, std::size_t count) const;

  // Gives the tensor the memory of `flat`, which has a Storage of its own and is used up.
  void move_to(const at::Tensor& flat) const;

  at::Tensor tensor;
  // Its dimensions from the outermost in memory to the innermost. Elements are numbered that way.
  std::vector<std::int64_t> dim_order;
  int group;
  bool is_local;  // This rank updates all of it, from an ordinary .grad.
  double norm_weight;
};

// A hash of a tensor's elements. It waits for the device.
std::uint64_t digest_of(const at::Tensor& tensor);

// An int64 scalar on the device of `flat`, whose bytes are a multiple of 8. It depends on every
// bit and on its place, and waits for nothing.
at::Tensor digest_on_device(const at::Tensor& flat);

}  // namespace shoal::torch_binding
