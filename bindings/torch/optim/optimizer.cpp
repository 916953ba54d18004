#include "optim/optimizer.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/api.h"
#include "errors.h"
#include "optim/allocator.h"
#include "tensors.h"
#include "training/api.h"

namespace shoal::torch_binding {
namespace {

using torch::autograd::variable_list;
using training::GradientEdit;

struct BackwardScale {
  double on_host = 1;
  at::Tensor on_device{};
};

std::mutex backward_scale_mutex;
BackwardScale backward_scale;

BackwardScale current_backward_scale() {
  const std::lock_guard lock(backward_scale_mutex);
  return backward_scale;
}

// In the wide type, or it would underflow.
at::Tensor divided(const at::Tensor& gradient, const at::Tensor& scale) {
  const at::NoGradGuard no_grad;
  return gradient.to(at::toOpMathType(gradient.scalar_type()), false, true)
      .div_(scale.to(gradient.device()));
}

// Contiguous, if the tensor is laid out as the parameter is.
at::Tensor in_memory_order(const at::Tensor& tensor, const ParameterSpec& parameter) {
  return std::ranges::is_sorted(parameter.dim_order) ? tensor : tensor.permute(parameter.dim_order);
}

at::Tensor dense_gradient(const at::Tensor& gradient, const ParameterSpec& parameter) {
  const at::NoGradGuard no_grad;
  at::Tensor dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
  if (dense.scalar_type() != parameter.tensor.scalar_type()) {
    dense = dense.to(at::toOpMathType(parameter.tensor.scalar_type()));
  }
  if (dense.is_neg() || dense._is_zerotensor()) dense = dense.clone();
  return in_memory_order(dense, parameter).contiguous().view(-1);
}

// Whether nothing but autograd refers to its memory. The caller of backward may hold the gradient
// that it passed, and overwrite it while we are still reducing.
bool is_autograds_alone(const at::Tensor& gradient) {
  if (!gradient.has_storage() || gradient.use_count() != 1) return false;
  if (!gradient.is_view()) return gradient.storage().use_count() == 1;
  return gradient.storage().use_count() == 2 && gradient._base().use_count() == 1;
}

// Newer releases of torch run post-accumulate hooks even if there was nothing to accumulate.
bool torch_runs_hooks_without_gradient() {
  struct Probe final : torch::autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& tensor) override { tensor.mutable_grad() = tensor.detach(); }
  };
  static const bool answer = [] {
    const at::Tensor leaf = at::zeros({}).requires_grad_();
    torch::autograd::impl::set_post_acc_grad_hooks(leaf, std::make_unique<Probe>());
    (*torch::autograd::impl::grad_accumulator(leaf))(variable_list(1));
    return leaf.grad().defined();
  }();
  return answer;
}

std::uint64_t form_of(const ParameterSpec& parameter) {
  std::uint64_t hash = parameter.group;
  for (const std::int64_t dim : parameter.dim_order) {
    hash = scramble(scramble(hash + dim) + parameter.tensor.size(dim));
  }
  return scramble(hash);
}

}  // namespace

// Runs before a parameter's AccumulateGrad, and leaves it nothing to accumulate.
struct TorchOptimizer::GradientHook final : torch::autograd::FunctionPreHook {
  GradientHook(std::weak_ptr<TorchOptimizer> owner, int index)
      : owner(std::move(owner)), index(index) {}

  variable_list operator()(const variable_list& gradients) override {
    const auto optimizer = owner.lock();
    if (!optimizer || !gradients[0].defined()) return gradients;
    const bool taken =
        translating_errors([&] { return optimizer->take_gradient(index, gradients[0]); });
    return taken ? variable_list(1) : gradients;
  }

  std::weak_ptr<TorchOptimizer> owner;
  int index;
};

// Tells the optimizer, once, that an outer backward call has resumed.
struct TorchOptimizer::ResumeHook final : torch::autograd::FunctionPreHook {
  explicit ResumeHook(std::weak_ptr<TorchOptimizer> owner) : owner(std::move(owner)) {}

  variable_list operator()(const variable_list& gradients) override {
    if (const auto optimizer = std::exchange(owner, {}).lock()) {
      const auto lock = optimizer->enter();
      translating_errors([&] { optimizer->watch_backward(); });
    }
    return gradients;
  }

  std::weak_ptr<TorchOptimizer> owner;
};

void TorchOptimizer::set_backward_scale(double scale, std::optional<at::Tensor> on_device) {
  const std::lock_guard lock(backward_scale_mutex);
  backward_scale = {scale, std::move(on_device).value_or(at::Tensor())};
}

at::Tensor TorchOptimizer::flattened(const at::Tensor& tensor, const ParameterSpec& parameter) {
  return in_memory_order(tensor.detach(), parameter).contiguous().view(-1);
}

TorchOptimizer::~TorchOptimizer() {
  for (const Parameter& parameter : parameters_) {
    if (parameter.placeholder && parameter.tensor.grad().is_same(*parameter.placeholder)) {
      parameter.tensor.mutable_grad().reset();
    }
  }
}

std::unique_lock<std::mutex> TorchOptimizer::enter() {
  TORCH_CHECK(fork_depth_ == fork_depth() || plan().buckets().empty(),
              "shoal: this process is a forked child, and the optimizer belongs to its parent");
  return std::unique_lock(mutex_);
}

void TorchOptimizer::add(std::vector<ParameterSpec> specs) {
  const auto lock = enter();
  notice_changes();
  deliver_deferred();
  std::vector<training::ParameterShape> shapes;
  for (const ParameterSpec& spec : specs) {
    const Input values = array_of(spec.tensor, false);
    shapes.push_back({values.type, values.count, !spec.placeholder, form_of(spec)});
  }
  take(shapes, specs);

  for (ParameterSpec& spec : specs) {
    const auto index = static_cast<int>(parameters_.size());
    groups_.push_back(spec.group);
    if (parameters_.emplace_back(Parameter{std::move(spec)}).placeholder) hook(index);
  }
  if (!plan().buckets().empty()) release_freed_memory();
}

// Each must get a Storage of its own, or they would look tied to code that saves them.
void TorchOptimizer::move(const ParameterSpec& parameter, const at::Tensor& flat_memory) {
  const at::Tensor& tensor = parameter.tensor;
  tensor.set_data(flat_memory.as_strided(tensor.sizes(), tensor.strides()));
  tensor.unsafeGetTensorImpl()->bump_version();
}

// A frozen parameter is hooked too, since nothing would tell us when it thaws.
void TorchOptimizer::hook(int index) {
  Parameter& parameter = parameters_[index];
  if (parameter.tensor.is_inference()) return;
  const bool is_trainable = parameter.tensor.requires_grad();
  parameter.tensor.set_requires_grad(true);
  auto accumulator = torch::autograd::impl::grad_accumulator(parameter.tensor);
  parameter.tensor.set_requires_grad(is_trainable);
  if (accumulator == parameter.accumulator) return;
  accumulator->add_pre_hook(std::make_unique<GradientHook>(weak_from_this(), index));
  parameter.accumulator = std::move(accumulator);
}

bool TorchOptimizer::owns(int index) const {
  const Parameter& parameter = parameters_[index];
  const Output expected = memory_of(index);
  const at::Tensor& tensor = parameter.tensor;
  if (tensor.device() != device_ || !is_dense_in(tensor, parameter.dim_order)) return false;
  const Output actual = array_of(tensor, false);
  return actual.type == expected.type && actual.count == expected.count &&
         (actual.count == 0 || actual.data == expected.data);
}

bool TorchOptimizer::take_gradient(int index, const at::Tensor& scaled) {
  auto lock = enter();
  Parameter& parameter = parameters_[index];
  const at::Tensor tensor = parameter.tensor;
  if (!owns(index)) {  // The next step says so.
    if (tensor.grad().is_same(*parameter.placeholder)) tensor.mutable_grad().reset();
    return false;
  }
  TORCH_CHECK(parameter.accumulator->post_hooks().empty(),
              "shoal: the model is wrapped in DistributedDataParallel, or something else waits for "
              "its gradients to be accumulated. shoal.optim averages the gradients itself: use the "
              "model without the wrapper, or use torch.optim with it.");
  if (!tensor.requires_grad()) return false;
  watch_backward();

  const BackwardScale scale = current_backward_scale();
  const double factor = 1 / scale.on_host;
  const at::Tensor quotient =
      scale.on_device.defined() ? divided(scaled, scale.on_device) : at::Tensor();
  const at::Tensor& gradient = quotient.defined() ? quotient : scaled;
  if (is_deferring_ || parameter.deferred.defined()) {
    const at::NoGradGuard no_grad;
    if (!parameter.deferred.defined()) {
      parameter.deferred = at::zeros_like(tensor, at::toOpMathType(tensor.scalar_type()));
    }
    parameter.deferred.add_(gradient, factor);
    has_deferred_ = true;
    if (!is_deferring_) deliver(index, std::exchange(parameter.deferred, {}).div_(factor), factor);
  } else {
    deliver(index, gradient, factor);
  }
  lock.unlock();
  const auto& user_hook = torch::autograd::impl::post_acc_grad_hooks(tensor);
  if (user_hook && !torch_runs_hooks_without_gradient()) (*user_hook)(tensor);
  return true;
}

void TorchOptimizer::deliver(int index, const at::Tensor& gradient, double factor) {
  const bool can_keep = is_autograds_alone(gradient);
  at::Tensor flat = dense_gradient(gradient, parameters_[index]);
  if (!can_keep && gradient.has_storage() && flat.is_alias_of(gradient))
    flat = flat.detach().clone();
  reducer().deliver(wrap(index, std::move(flat)), factor);
}

void TorchOptimizer::deliver_deferred() {
  if (!std::exchange(has_deferred_, false)) return;
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    if (parameters_[index].deferred.defined()) {
      deliver(index, std::exchange(parameters_[index].deferred, {}), 1);
    }
  }
}

void TorchOptimizer::watch_backward() {
  if (!watched_tasks_.insert(torch::autograd::get_current_graph_task_id()).second) return;
  notice_changes();
  show_placeholders();
  has_noticed_ = false;
  call_after_backward(&TorchOptimizer::backward_ended);
}

// After all that have been asked for so far.
void TorchOptimizer::call_after_backward(void (TorchOptimizer::*method)()) {
  torch::autograd::Engine::get_default_engine().queue_callback([owner = weak_from_this(), method] {
    if (const auto optimizer = owner.lock()) translating_errors([&] { (*optimizer.*method)(); });
  });
}

// Reentrant checkpointing runs a backward call inside a node of another. The outer call's end can
// be asked for only from within it, which the nodes that come next are.
void TorchOptimizer::backward_ended() {
  const auto lock = enter();
  if (const auto outer_node = torch::autograd::get_current_node()) {
    for (const torch::autograd::Edge& edge : outer_node->next_edges()) {
      if (edge.is_valid())
        edge.function->add_pre_hook(std::make_unique<ResumeHook>(weak_from_this()));
    }
    return;
  }
  watched_tasks_.clear();
  if (!is_deferring_) deliver_deferred();
  reducer().end_pass();
  release_unwanted_memory();
  call_after_backward(&TorchOptimizer::drain);
}

void TorchOptimizer::drain() {
  const auto lock = enter();
  reducer().drain();
}

// A .grad that is no longer our placeholder has been cleared, or replaced by a real gradient.
void TorchOptimizer::notice_changes() {
  std::vector<std::pair<int, at::Tensor>> assigned;
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    Parameter& parameter = parameters_[index];
    const at::Tensor& gradient = parameter.tensor.grad();
    if (!parameter.placeholder || gradient.is_same(*parameter.placeholder)) continue;
    if (std::exchange(parameter.shows_placeholder, false)) {
      parameter.deferred.reset();
      reducer().edit(index, {GradientEdit::Kind::discard});
    }
    if (!gradient.defined() || !owns(index)) continue;
    TORCH_CHECK(
        !gradient.key_set().has(c10::DispatchKey::Python),
        "shoal: a parameter's .grad has been set to another placeholder or tensor subclass");
    assigned.emplace_back(index, gradient);
  }
  for (const auto& [index, gradient] : assigned) {
    deliver(index, gradient, 1);
    parameters_[index].tensor.mutable_grad() = *parameters_[index].placeholder;
    parameters_[index].shows_placeholder = true;
  }
}

// On all trainable parameters, since another rank may have a gradient for any of them.
void TorchOptimizer::show_placeholders() {
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    Parameter& parameter = parameters_[index];
    if (!parameter.placeholder || parameter.tensor.grad().defined()) continue;
    if (!parameter.tensor.requires_grad() || !owns(index)) continue;
    parameter.tensor.mutable_grad() = *parameter.placeholder;
    parameter.shows_placeholder = true;
  }
}

bool TorchOptimizer::set_deferring(bool deferring) {
  const auto lock = enter();
  return std::exchange(is_deferring_, deferring && can_defer_);
}

void TorchOptimizer::edit(int index, const GradientEdit& edit) {
  const auto lock = enter();
  Parameter& parameter = parameters_.at(index);
  if (parameter.deferred.defined() && edit.kind == GradientEdit::Kind::scale) {
    parameter.deferred.mul_(edit.factor);
  } else if (parameter.deferred.defined()) {
    parameter.deferred.zero_();
  }
  reducer().edit(index, edit);
}

void TorchOptimizer::scale_by(int index, const at::Tensor& factor) {
  edit(index, {GradientEdit::Kind::scale, factor.item<double>()});
}

at::Tensor TorchOptimizer::norm(int index, bool is_largest) {
  const auto lock = enter();
  TORCH_CHECK(torch::autograd::get_current_graph_task_id() == -1,
              "shoal: a gradient's norm is not known until backward has ended");
  if (!std::exchange(has_noticed_, true) || has_deferred_) notice_changes();
  deliver_deferred();
  return find_norm(index, is_largest);
}

void TorchOptimizer::set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient) {
  const auto lock = enter();
  parameters_.at(index).tensor = std::move(weights);
  parameters_.at(index).local_gradient = std::move(gradient).value_or(at::Tensor());
}

training::StepRequest TorchOptimizer::prepare_request() {
  notice_changes();
  deliver_deferred();
  watched_tasks_.clear();
  has_noticed_ = false;
  drop_request();
  training::StepRequest request{};
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    Parameter& parameter = parameters_[index];
    if (parameter.placeholder) {
      if (request.rebound_parameter < 0 && !owns(index)) request.rebound_parameter = index;
      continue;
    }
    const at::Tensor& tensor = parameter.tensor;
    const training::ParameterShape& shape = plan().parameters()[index].shape;
    const bool is_dense = tensor.device() == device_ && is_dense_in(tensor, parameter.dim_order);
    const Output weights = is_dense ? array_of(tensor, true) : Output();
    if (weights.type != shape.type || weights.count != shape.count) {
      throw training::ParameterError(
          index, "{} has changed its dtype, size, layout or device since the optimizer was made");
    }
    const auto given = std::exchange(parameter.local_gradient, std::nullopt);
    const at::Tensor& gradient = given ? *given : tensor.grad();
    Input values;
    if (gradient.defined()) {
      if (gradient.key_set().has(c10::DispatchKey::Python)) {
        throw training::ParameterError(
            index, "the gradient of {} is a tensor subclass, or belongs to another optimizer");
      }
      parameter.flat_gradient = dense_gradient(gradient, parameter);
      values = array_of(parameter.flat_gradient, false);
    }
    locals_.push_back({index, weights, gradient.defined(), values, parameter.norm_weight});
  }
  request.settings_index = groups_;
  request.locals = locals_;
  return request;
}

void TorchOptimizer::drop_request() {
  for (const training::LocalParameter& local : std::exchange(locals_, {})) {
    parameters_[local.parameter].flat_gradient.reset();
  }
}

void TorchOptimizer::mark_changed(int index) {
  const at::Tensor& tensor = parameters_[index].tensor;
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

at::Tensor TorchOptimizer::weights_piece(int index) const {
  const Parameter& parameter = parameters_.at(index);
  return parameter.placeholder ? sharded_piece(index) : flattened(parameter.tensor, parameter);
}

}  // namespace shoal::torch_binding
