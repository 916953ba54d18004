// What stands in a parameter's .grad while the gradient itself is sharded over the ranks.

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>

namespace shoal::torch_binding {

class GradientLink;

// The gradient that a placeholder and its aliases stand for.
struct GradientCell {
  // Takes `values` to be what the shards hold.
  void mark_clean();
  // Whether `values` has changed since, in any way. It may hash them.
  bool find_edit();

  std::weak_ptr<GradientLink> link;  // Empty once the parameter has gone on to another gradient.
  int index = 0;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> parameter;
  at::Tensor values{};                  // All of it, if it has been needed.
  std::function<at::Tensor()> fetch{};  // How to get it, once there is no link.

  bool is_edited = false;
  bool may_differ = false;  // Between ranks.
  std::uint64_t digest = 0;
  std::int64_t version = 0;
};

// Makes an instance of Python's subclass of Tensor, with no memory.
using MakeWrapper = std::function<at::Tensor(const at::Tensor& like)>;

// Makes `wrapper` a placeholder for `cell`.
void attach_cell(const at::Tensor& wrapper, std::shared_ptr<GradientCell> cell);
// Null if the tensor is no placeholder.
std::shared_ptr<GradientCell> cell_of(const at::Tensor& tensor);

// Whether the program can reach a placeholder of which C++ has `references`.
bool is_held(const at::Tensor& placeholder, std::size_t references);

// Has the link called before a read of the parameter's .grad gives anything but `plain` or None.
// Torch has no hook for that, nor for assigning to .grad, and both must be seen in time: an
// assigned gradient is to be averaged before it is clipped, and only a wait can tell whether any
// rank has used a parameter.
struct GradWatch {
  std::weak_ptr<GradientLink> link;
  int index;
  std::atomic<const c10::TensorImpl*> plain = nullptr;
};

// Replaces any earlier watch. Returns false for a view, which cannot have one.
bool watch_grad(const at::Tensor& parameter, std::shared_ptr<GradWatch> watch);
std::shared_ptr<GradWatch> watch_of(const at::Tensor& parameter);

}  // namespace shoal::torch_binding
