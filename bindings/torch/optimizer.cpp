#include "optimizer.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "allocator.h"
#include "backend.h"
#include "base/numbers.h"
#include "errors.h"
#include "sharding/errors.h"
#include "tensors.h"
#include "threads.h"

namespace shoal::torch_binding {
namespace {

using sharding::GradientEdit;
using torch::autograd::variable_list;

std::atomic<double> backward_scale = 1;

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
  return in_memory_order(dense, parameter).contiguous();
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

std::shared_ptr<TorchOptimizer> TorchOptimizer::create(std::unique_ptr<sharding::Exchange> exchange,
                                                       sharding::OptimizerOptions options) {
  options.parallel_for = parallel_for;
  options.check_interrupt = check_python_interrupt;
  // Its threads may need the GIL to finish. A forked child does not have them, and lets it be.
  const auto destroy = [](TorchOptimizer* optimizer) {
    if (optimizer->fork_depth_ == fork_depth()) without_gil([&] { delete optimizer; });
  };
  return {new TorchOptimizer(std::move(exchange), std::move(options)), destroy};
}

void TorchOptimizer::set_backward_scale(double scale) {
  backward_scale = scale;
}

TorchOptimizer::TorchOptimizer(std::unique_ptr<sharding::Exchange> exchange,
                               sharding::OptimizerOptions options)
    : can_defer_(exchange->uses_network()), core_(std::move(exchange), std::move(options)) {}

TorchOptimizer::~TorchOptimizer() {
  for (const Parameter& parameter : parameters_) {
    if (parameter.placeholder && parameter.tensor.grad().is_same(*parameter.placeholder)) {
      parameter.tensor.mutable_grad().reset();
    }
  }
}

std::unique_lock<std::mutex> TorchOptimizer::enter() {
  TORCH_CHECK(fork_depth_ == fork_depth() || core_.plan().buckets().empty(),
              "shoal: this process is a forked child, and the optimizer belongs to its parent");
  return std::unique_lock(mutex_);
}

void TorchOptimizer::add(std::vector<ParameterSpec> specs) {
  const auto lock = enter();
  notice_changes();
  deliver_deferred();
  std::vector<sharding::ParameterShape> shapes;
  std::vector<Input> values;
  for (const ParameterSpec& spec : specs) {
    values.push_back(array_of(spec.tensor, false));
    shapes.push_back({values.back().type, values.back().count, !spec.placeholder, form_of(spec)});
  }
  core_.add(shapes, values);

  for (ParameterSpec& spec : specs) {
    const auto index = static_cast<int>(parameters_.size());
    groups_.push_back(spec.group);
    const Parameter& parameter = parameters_.emplace_back(Parameter{std::move(spec)});
    if (!parameter.placeholder) continue;
    // Each gets a Storage of its own, or they would look tied to code that saves them.
    const at::Tensor& tensor = parameter.tensor;
    tensor.set_data(tensor_over(core_.visible_weights(index), core_.weights_owner(index))
                        .as_strided(tensor.sizes(), tensor.strides()));
    tensor.unsafeGetTensorImpl()->bump_version();
    hook(index);
  }
  if (!core_.plan().buckets().empty()) release_freed_memory();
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
  const Output expected = core_.visible_weights(index);
  const at::Tensor& tensor = parameter.tensor;
  if (!tensor.is_cpu() || !is_dense_in(tensor, parameter.dim_order)) return false;
  const Output actual = array_of(tensor, false);
  return actual.type == expected.type && actual.count == expected.count &&
         (actual.count == 0 || actual.data == expected.data);
}

bool TorchOptimizer::take_gradient(int index, const at::Tensor& gradient) {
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

  const double factor = 1 / backward_scale;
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
  const auto dense = std::make_shared<at::Tensor>(dense_gradient(gradient, parameters_[index]));
  if (!can_keep && gradient.has_storage() && dense->is_alias_of(gradient)) *dense = dense->clone();
  core_.reducer().deliver({index, array_of(*dense, false), dense}, factor);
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
  torch::autograd::Engine::get_default_engine().queue_callback([owner = weak_from_this()] {
    if (const auto optimizer = owner.lock())
      translating_errors([&] { optimizer->backward_ended(); });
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
  core_.reducer().end_pass();
  release_unwanted_memory();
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
      core_.reducer().edit(index, {GradientEdit::Kind::discard});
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
  core_.reducer().edit(index, edit);
}

kernels::Magnitude TorchOptimizer::magnitude(int index) {
  const auto lock = enter();
  TORCH_CHECK(torch::autograd::get_current_graph_task_id() == -1,
              "shoal: a gradient's norm is not known until backward has ended");
  if (!std::exchange(has_noticed_, true) || has_deferred_) notice_changes();
  deliver_deferred();
  return core_.reducer().magnitude(index);
}

void TorchOptimizer::set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient) {
  const auto lock = enter();
  parameters_.at(index).tensor = std::move(weights);
  parameters_.at(index).local_gradient = std::move(gradient).value_or(at::Tensor());
}

sharding::StepRequest TorchOptimizer::prepare_request() {
  notice_changes();
  deliver_deferred();
  watched_tasks_.clear();
  has_noticed_ = false;
  locals_.clear();
  local_gradients_.clear();
  sharding::StepRequest request{};
  for (int index = 0; index < std::ssize(parameters_); ++index) {
    Parameter& parameter = parameters_[index];
    if (parameter.placeholder) {
      if (request.rebound_parameter < 0 && !owns(index)) request.rebound_parameter = index;
      continue;
    }
    const at::Tensor& tensor = parameter.tensor;
    const sharding::ParameterShape& shape = core_.plan().parameters()[index].shape;
    const bool is_dense = tensor.is_cpu() && is_dense_in(tensor, parameter.dim_order);
    const Output weights = is_dense ? array_of(tensor, true) : Output();
    if (weights.type != shape.type || weights.count != shape.count) {
      throw sharding::ParameterError(
          index, "{} has changed its dtype, size, layout or device since the optimizer was made");
    }
    const auto given = std::exchange(parameter.local_gradient, std::nullopt);
    const at::Tensor& gradient = given ? *given : tensor.grad();
    Input values;
    if (gradient.defined()) {
      if (gradient.key_set().has(c10::DispatchKey::Python)) {
        throw sharding::ParameterError(
            index, "the gradient of {} is a tensor subclass, or belongs to another optimizer");
      }
      values = array_of(local_gradients_.emplace_back(dense_gradient(gradient, parameter)), false);
    }
    locals_.push_back({index, weights, gradient.defined(), values, parameter.norm_weight});
  }
  request.settings_index = groups_;
  request.locals = locals_;
  return request;
}

sharding::StepResult TorchOptimizer::step(const std::vector<kernels::UpdateSettings>& settings,
                                          std::optional<double> max_norm) {
  const auto lock = enter();
  sharding::StepRequest request = prepare_request();
  request.settings = settings;
  request.max_norm = max_norm;
  const std::vector<std::int64_t> steps_before = core_.steps;
  const sharding::StepResult result = core_.step(request);
  local_gradients_.clear();
  show_placeholders();
  // A graph that saved the old weights must refuse to run backward, as after any in-place change.
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& tensor = parameters_[index].tensor;
    if (core_.steps[index] != steps_before[index] && !tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->bump_version();
    }
  }
  return result;
}

void TorchOptimizer::begin_checkpoint(bool overwriting) {
  const auto lock = enter();
  core_.begin_checkpoint(prepare_request(), overwriting);
  local_gradients_.clear();
}

void TorchOptimizer::end_checkpoint() {
  const auto lock = enter();
  core_.end_checkpoint();
}

at::Tensor TorchOptimizer::weights_piece(int index) const {
  const Parameter& parameter = parameters_.at(index);
  if (parameter.placeholder)
    return tensor_over(core_.settled_piece(index), core_.weights_owner(index));
  return in_memory_order(parameter.tensor.detach(), parameter).view(-1);
}

at::Tensor TorchOptimizer::state_piece(int index, sharding::Slot slot) const {
  return tensor_over(core_.state().array(index, slot), core_.state().owner(index));
}

}  // namespace shoal::torch_binding
