#include "optim/host_optimizer.h"

#include <ATen/ops/full.h>

#include "tensors.h"
#include "threads.h"

namespace shoal::torch_binding {
namespace {

training::OptimizerOptions with_torch_threads(training::OptimizerOptions options) {
  options.parallel_for = parallel_for;
  options.check_interrupt = check_python_interrupt;
  return options;
}

}  // namespace

HostOptimizer::HostOptimizer(std::unique_ptr<training::Exchange> exchange,
                             training::OptimizerOptions options, c10::Device device)
    : TorchOptimizer(device, exchange->uses_network()),
      core_(std::move(exchange), with_torch_threads(std::move(options))) {}

void HostOptimizer::take(std::span<const training::ParameterShape> shapes,
                         std::span<const ParameterSpec> specs) {
  std::vector<Input> values;
  for (const ParameterSpec& spec : specs) values.push_back(array_of(spec.tensor, false));
  core_.add(shapes, values);
  auto index = static_cast<int>(parameters_.size());
  for (const ParameterSpec& spec : specs) {
    if (spec.placeholder) move(spec, tensor_over(memory_of(index), core_.weights_owner(index)));
    ++index;
  }
}

training::LocalGradient HostOptimizer::wrap(int index, at::Tensor flat) {
  const Input values = array_of(flat, false);
  return {index, values, std::make_shared<at::Tensor>(std::move(flat))};
}

at::Tensor HostOptimizer::find_norm(int index, bool is_largest) {
  const kernels::Magnitude magnitude = core_.magnitude(index);
  return at::full({}, is_largest ? magnitude.largest : std::sqrt(magnitude.squares),
                  at::TensorOptions(at::kDouble).device(device_));
}

training::StepResult HostOptimizer::step(const std::vector<kernels::UpdateSettings>& settings,
                                         std::optional<double> max_norm) {
  const auto lock = enter();
  training::StepRequest request = prepare_request();
  request.settings = settings;
  request.max_norm = max_norm;
  const std::vector<std::int64_t> steps_before = core_.steps;
  fetch(true);
  const training::StepResult result = core_.step(request);
  give_back(!result.skipped);
  drop_request();
  show_placeholders();
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    if (core_.steps[index] != steps_before[index]) mark_changed(index);
  }
  return result;
}

void HostOptimizer::begin_checkpoint(bool overwriting) {
  const auto lock = enter();
  const training::StepRequest request = prepare_request();
  fetch(false);
  core_.begin_checkpoint(request, overwriting);
  // If the caller fails to overwrite them, edits that were dropped must be found again.
  if (!overwriting) give_back(false);
  drop_request();
}

void HostOptimizer::end_checkpoint() {
  const auto lock = enter();
  core_.end_checkpoint();
  give_back(false);
}

at::Tensor HostOptimizer::sharded_piece(int index) const {
  return tensor_over(core_.settled_piece(index), core_.weights_owner(index));
}

at::Tensor HostOptimizer::state_piece(int index, training::Slot slot) const {
  return tensor_over(core_.state().array(index, slot), core_.state().owner(index));
}

}  // namespace shoal::torch_binding
