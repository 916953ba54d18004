#include "optim/optimizer.h"

#include <ATen/ops/empty.h>

#include "backend/backend.h"
#include "optim/allocator.h"
#include "optim/host_tensors.h"
#include "side_stream.h"
#include "tensors.h"

namespace shoal::torch_binding {

TorchOptimizer::TorchOptimizer(training::Groups groups,
                               const training::Optimizer::MakeShards& make_shards,
                               c10::Device device, MakeWrapper make_wrapper)
    : device_(device), core_(std::move(groups), make_shards, check_python_interrupt) {
  training::Exchange& data = *core_.groups().data;
  const bool is_sending_costly = core_.shards().is_late() ? data.size() > 1 : data.uses_network();
  link_ = std::make_shared<GradientLink>(core_, tensors_, device, std::move(make_wrapper),
                                         is_sending_costly);
}

void TorchOptimizer::add(std::vector<ParameterSpec> specs) {
  const auto lock = link_->enter();
  link_->flush();
  std::vector<training::ParameterShape> shapes;
  for (const ParameterSpec& spec : specs) {
    const Input values = array_of(spec.tensor, false);
    shapes.push_back({values.type, values.count, spec.is_local, spec.form()});
  }
  core_.add(shapes);
  for (const ParameterSpec& spec : specs) {
    const auto watch = watch_of(spec.tensor);
    const auto earlier = watch ? watch->link.lock() : nullptr;
    if (!earlier || earlier->was_released(watch->index)) continue;
    earlier->release(watch->index);
    if (spec.is_local) spec.move_to(spec.flattened(spec.tensor).clone());
  }
  tensors_->take(specs);

  std::size_t moved_bytes = 0;
  for (ParameterSpec& spec : specs) {
    moved_bytes += spec.is_local ? 0 : spec.tensor.nbytes();
    groups_.push_back(spec.group);
    link_->add(parameters_.emplace_back(Parameter{std::move(spec)}));
  }
  // It takes milliseconds, however little there is.
  if (moved_bytes >= mib) release_freed_memory();
}

bool TorchOptimizer::owns(int index) const {
  const Parameter& parameter = parameters_[index];
  const Output expected = tensors_->memory_of(index);
  return !link_->was_released(index) && parameter.is_like(device_, expected.type, expected.count) &&
         (expected.count == 0 || array_of(parameter.tensor, false).data == expected.data);
}

void TorchOptimizer::set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient) {
  const auto lock = link_->enter();
  parameters_.at(index).tensor = std::move(weights);
  parameters_.at(index).local_gradient = std::move(gradient).value_or(at::Tensor());
}

training::StepRequest TorchOptimizer::prepare(Locals& locals, bool with_gradients) {
  training::StepRequest request{};
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    Parameter& parameter = parameters_[index];
    if (!parameter.is_local) {
      if (request.rebound_parameter < 0 && !owns(index)) request.rebound_parameter = index;
      continue;
    }
    const training::ParameterShape& shape = core_.plan().parameters()[index].shape;
    if (!parameter.is_like(device_, shape.type, shape.count)) {
      throw training::ParameterError(
          index, "{} has changed its dtype, size, layout or device since the optimizer was made");
    }
    const auto given = std::exchange(parameter.local_gradient, std::nullopt);
    at::Tensor gradient = !with_gradients ? at::Tensor() : given ? *given : parameter.tensor.grad();
    if (const auto cell = cell_of(gradient)) gradient = values_of(*cell);
    if (gradient.defined()) {
      if (gradient.key_set().has(c10::DispatchKey::Python)) {
        throw training::ParameterError(index, "the gradient of {} is a tensor subclass");
      }
      gradient = parameter.dense_gradient(gradient);
    }
    locals.arrays.push_back({index, array_of(parameter.tensor, true), gradient.defined(),
                             gradient.defined() ? array_of(gradient, false) : Output(),
                             parameter.norm_weight});
    // A view takes a microsecond to make, and only a device has use for it.
    const bool needs_view = typeid(*tensors_) != typeid(HostTensors);
    locals.tensors.push_back(
        {needs_view ? weights_piece(index) : at::Tensor(), std::move(gradient)});
  }
  if (tensors_ != nullptr) tensors_->stage(locals, core_.guard);
  request.groups = groups_;
  request.locals = locals.arrays;
  return request;
}

void TorchOptimizer::step(const std::vector<kernels::UpdateSettings>& settings,
                          std::optional<double> max_norm) {
  const auto lock = link_->enter();
  link_->flush();
  Locals locals;
  training::StepRequest request = prepare(locals, true);
  request.settings = settings;
  request.max_norm = max_norm;
  const std::vector<int> changed = core_.step(request);
  if (tensors_ != nullptr) tensors_->unstage(locals, !changed.empty());
  link_->after_step();
  // A graph that saved the old weights must refuse to run backward, as after any in-place change.
  for (const int index : changed) {
    const at::Tensor& tensor = parameters_[index].tensor;
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void TorchOptimizer::begin_checkpoint(bool overwriting) {
  const auto lock = link_->enter();
  Locals locals;
  core_.begin_checkpoint(prepare(locals, false), overwriting);
  // If the caller fails to overwrite them, edits that were dropped must be found again.
  if (!overwriting) tensors_->unstage(locals, false);
}

void TorchOptimizer::end_checkpoint() {
  const auto lock = link_->enter();
  core_.end_checkpoint();
}

void TorchOptimizer::agree_on_state(std::uint64_t digest) {
  const auto lock = link_->enter();
  link_->flush();
  core_.agree_on_state(digest);
}

at::Tensor TorchOptimizer::weights_piece(int index) const {
  const Parameter& parameter = parameters_.at(index);
  return parameter.is_local ? parameter.flattened(parameter.tensor)
                            : tensors_->weights_piece(index);
}

at::Tensor TorchOptimizer::read_state(int index, training::Slot slot, bool is_whole) {
  const auto lock = link_->enter();
  const training::Placement& placement = core_.plan().parameters().at(index);
  std::vector<training::Range> pieces = core_.plan().pieces(index);
  if (!is_whole) {
    std::ranges::fill(pieces, training::Range());
    pieces[core_.plan().rank()] = {0, placement.piece.count()};
  }
  const std::size_t count = is_whole ? placement.shape.count : placement.piece.count();
  const bool is_double = placement.shape.type == DataType::float64;
  at::Tensor flat =
      at::empty({static_cast<std::int64_t>(count)}, is_double ? at::kDouble : at::kFloat);
  StreamMark(device_).await();
  core_.server()->fetch(index, slot, pieces, array_of(flat, true));
  return flat;
}

}  // namespace shoal::torch_binding
