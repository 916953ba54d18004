// A conjugated or negated view is a flag on the tensor. torch's dispatcher replaces such arguments
// with plain copies, and since c10d's schemas mark nothing as written, results go to the copy and
// are lost. These kernels let the views through to our backend, which writes them properly.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend/backend.h"

namespace shoal::torch_binding {
namespace {

bool is_our_group(const c10::IValue& argument, c10::DeviceType type) {
  if (!argument.isCustomClass() ||
      argument.type() != c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>()) {
    return false;
  }
  const auto group = argument.toCustomClass<c10d::ProcessGroup>();
  const auto devices = group->getDeviceTypes();
  return std::ranges::count(devices, c10::Device(type)) != 0 &&
         group->getBackend(type)->getBackendName() == "shoal";
}

// What torch does without us, for the groups of other backends.
void resolve(c10::IValue& argument) {
  if (argument.isTensor()) {
    argument = argument.toTensor().resolve_conj().resolve_neg();
  } else if (argument.isTensorList()) {
    std::vector<at::Tensor> tensors = argument.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = tensor.resolve_conj().resolve_neg();
    argument = tensors;
  }
}

void pass_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  // In a "cpu:shoal,cuda:nccl" group, only the CPU tensors come to us.
  const c10::DeviceType type = c10::dispatchKeyToDeviceType(
      c10::toRuntimePerBackendFunctionalityKey(c10::DispatchKey::Dense, keys.highestBackendKey()));
  if (std::ranges::none_of(arguments, [&](const auto& one) { return is_our_group(one, type); })) {
    std::ranges::for_each(arguments, resolve);
  }
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, keys.highestPriorityTypeId()),
      stack);
}

}  // namespace

void pass_lazy_views_to_backend() {
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    // Never destroyed, since that would undo the registrations.
    auto* library = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    for (const c10::OperatorName& op : c10::Dispatcher::singleton().getAllOpNames()) {
      if (!op.name.starts_with("c10d::")) continue;
      library->impl(c10::toString(op).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<pass_views>());
    }
  }
}

}  // namespace shoal::torch_binding
