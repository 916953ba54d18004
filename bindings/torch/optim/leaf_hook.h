// The hook before a leaf's AccumulateGrad, and the loss scale that it takes out.

#pragma once

#include <torch/csrc/autograd/variable.h>

namespace shoal::torch_binding {

class GradientLink;

using Accumulator = decltype(torch::autograd::impl::grad_accumulator(at::Tensor()));

// What the loss of a backward call was multiplied by: a number, and a scalar on a device.
struct LossScale {
  // Of the backward call that this thread is working for.
  static LossScale current();

  double on_host = 1;
  at::Tensor on_device{};
};

// Gives the leaf's gradients to `link`, for as long as the result is kept. It may be frozen.
Accumulator hook_leaf(const at::Tensor& leaf, std::weak_ptr<GradientLink> link, int index);

// Runs `backward`, whose loss was multiplied by `scale`. Gradients come out unscaled for all that
// hook_leaf() has had, for `leaves`, and for every leaf that `root` leads to.
void run_scaled_backward(const std::function<void()>& backward, LossScale scale,
                         const std::vector<at::Tensor>& leaves, const at::Tensor& root);

}  // namespace shoal::torch_binding
