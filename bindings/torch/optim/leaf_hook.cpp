#include "optim/leaf_hook.h"

#include <ATen/OpMathType.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <unordered_set>

#include "errors.h"
#include "optim/gradient_link.h"

namespace shoal::torch_binding {
namespace {

using torch::autograd::Node;
using torch::autograd::variable_list;

// Autograd carries this kind of thread-local value to its own threads, and to no others.
struct ScaleInfo final : c10::DebugInfoBase {
  explicit ScaleInfo(LossScale scale) : scale(std::move(scale)) {}

  LossScale scale;
};

// In the wide type, or it would underflow.
at::Tensor divided(const at::Tensor& gradient, const at::Tensor& scale) {
  return gradient.to(at::toOpMathType(gradient.scalar_type())).div(scale.to(gradient.device()));
}

struct LeafHook final : torch::autograd::FunctionPreHook {
  static LeafHook& of(Node& accumulator) {
    for (const auto& hook : accumulator.pre_hooks()) {
      if (auto* found = dynamic_cast<LeafHook*>(hook.get())) return *found;
    }
    accumulator.add_pre_hook(std::make_unique<LeafHook>());
    return static_cast<LeafHook&>(*accumulator.pre_hooks().back());
  }

  variable_list operator()(const variable_list& gradients) override {
    if (!gradients[0].defined()) return gradients;
    const LossScale scale = LossScale::current();
    const at::Tensor quotient =
        scale.on_device.defined() ? divided(gradients[0], scale.on_device) : at::Tensor();
    const at::Tensor& gradient = quotient.defined() ? quotient : gradients[0];
    const auto owner = link.lock();
    if (owner &&
        translating_errors([&] { return owner->take(index, gradient, 1 / scale.on_host); })) {
      return variable_list(1);
    }
    if (!quotient.defined() && scale.on_host == 1) return gradients;
    return {gradient.div(scale.on_host).to(gradients[0].scalar_type())};
  }

  std::weak_ptr<GradientLink> link;
  int index = 0;
};

void hook_all_leaves(Node& root) {
  std::unordered_set<Node*> seen{&root};
  for (std::vector<Node*> open{&root}; !open.empty();) {
    Node& node = *open.back();
    open.pop_back();
    if (node.num_outputs() == 0 &&
        dynamic_cast<torch::autograd::AccumulateGrad*>(&node) != nullptr) {
      LeafHook::of(node);
    }
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      if (edge.is_valid() && seen.insert(edge.function.get()).second)
        open.push_back(edge.function.get());
    }
  }
}

}  // namespace

LossScale LossScale::current() {
  const auto* info =
      dynamic_cast<ScaleInfo*>(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
  return info != nullptr ? info->scale : LossScale();
}

Accumulator hook_leaf(const at::Tensor& leaf, std::weak_ptr<GradientLink> link, int index) {
  const bool is_trainable = leaf.requires_grad();
  leaf.set_requires_grad(true);
  Accumulator accumulator = torch::autograd::impl::grad_accumulator(leaf);
  leaf.set_requires_grad(is_trainable);
  LeafHook& hook = LeafHook::of(*accumulator);
  hook.link = std::move(link);
  hook.index = index;
  return accumulator;
}

// Reentrant checkpointing hides leaves from the root.
void run_scaled_backward(const std::function<void()>& backward, LossScale scale,
                         const std::vector<at::Tensor>& leaves, const at::Tensor& root) {
  std::vector<Accumulator> kept;
  for (const at::Tensor& leaf : leaves) {
    if (leaf.requires_grad())
      LeafHook::of(*kept.emplace_back(torch::autograd::impl::grad_accumulator(leaf)));
  }
  if (root.defined() && root.grad_fn()) hook_all_leaves(*root.grad_fn());
  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PRODUCER_INFO,
                                  std::make_shared<ScaleInfo>(std::move(scale)));
  backward();
}

}  // namespace shoal::torch_binding
