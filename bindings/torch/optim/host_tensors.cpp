#include "optim/host_tensors.h"

#include <ATen/ops/full.h>

#include "tensors.h"

namespace shoal::torch_binding {

void HostTensors::take(std::span<const ParameterSpec> specs) {
  std::vector<Input> values;
  for (const ParameterSpec& spec : specs) values.push_back(array_of(spec.tensor, false));
  fill(values);
  auto index = static_cast<int>(plan_.parameters().size() - specs.size());
  for (const ParameterSpec& spec : specs) {
    if (!spec.is_local) spec.move_to(tensor_over(memory_of(index), weights_owner(index)));
    ++index;
  }
}

at::Tensor HostTensors::weights_piece(int index) const {
  return tensor_over(settled_piece(index), weights_owner(index));
}

at::Tensor HostTensors::state_piece(int index, training::Slot slot, bool /*is_needed*/) {
  return tensor_over(state().of(index).array(slot), state().of(index).memory);
}

void HostTensors::pack_moment(int index, training::Slot slot, Input values) {
  training::pack_moment(slot, values, state().of(index).packed(slot));
}

training::LocalGradient HostTensors::wrap(int index, at::Tensor flat) {
  const Input values = array_of(flat, false);
  return {index, values, std::make_shared<at::Tensor>(std::move(flat))};
}

at::Tensor HostTensors::norm(int index, bool is_largest, const training::GradientEdit& edit) {
  const kernels::Magnitude magnitude = gradients().magnitude(index, edit);
  return at::full({}, is_largest ? magnitude.largest : std::sqrt(magnitude.squares), at::kDouble);
}

}  // namespace shoal::torch_binding
