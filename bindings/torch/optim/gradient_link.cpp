#include "optim/gradient_link.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <map>

#include "errors.h"
#include "optim/allocator.h"

namespace shoal::torch_binding {
namespace {

using torch::autograd::variable_list;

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

std::atomic<std::uint64_t> links_made = 0;

// The links whose backward call has just ended, by age. A call reaches them in any order, but the
// ranks must wait for them in one.
thread_local std::map<std::uint64_t, std::weak_ptr<GradientLink>> links_to_drain;

}  // namespace

// Tells the link, once, that an outer backward call has resumed.
struct GradientLink::ResumeHook final : torch::autograd::FunctionPreHook {
  explicit ResumeHook(std::weak_ptr<GradientLink> owner) : owner(std::move(owner)) {}

  variable_list operator()(const variable_list& gradients) override {
    if (const auto link = std::exchange(owner, {}).lock()) {
      const auto lock = link->enter();
      translating_errors([&] { link->watch_backward(); });
    }
    return gradients;
  }

  std::weak_ptr<GradientLink> owner;
};

GradientLink::GradientLink(training::Optimizer& core, ShardTensors* tensors, c10::Device device,
                           MakeWrapper make_wrapper, bool is_sending_costly)
    : core_(core),
      tensors_(tensors),
      device_(device),
      make_wrapper_(std::move(make_wrapper)),
      is_sending_costly_(is_sending_costly),
      number_(links_made++) {}

std::unique_lock<std::recursive_mutex> GradientLink::enter() {
  TORCH_CHECK(fork_depth_ == fork_depth() || core_.plan().buckets().empty(),
              "shoal: this process is a forked child, and the optimizer belongs to its parent");
  return std::unique_lock(mutex_);
}

void GradientLink::add(const ParameterSpec& spec) {
  const auto index = static_cast<int>(parameters_.size());
  Parameter& parameter = parameters_.emplace_back(Parameter{spec});
  if (spec.is_local) return;
  parameter.watch = std::make_shared<GradWatch>(weak_from_this(), index);
  make_placeholder(index);
  if (spec.tensor.is_inference()) return;
  parameter.is_watched = watch_grad(spec.tensor, parameter.watch);
  hook(index);
}

// A frozen parameter is hooked too, since nothing would tell us when it thaws.
void GradientLink::hook(int index) {
  Parameter& parameter = parameters_[index];
  parameter.accumulator = hook_leaf(parameter.tensor, weak_from_this(), index);
}

void GradientLink::renew_hooks() {
  const auto lock = enter();
  for (const int index : indices()) {
    const Parameter& parameter = parameters_[index];
    if (!parameter.accumulator || !parameter.is_linked() || !fits(index)) continue;
    if (torch::autograd::impl::try_get_grad_accumulator(parameter.tensor) != parameter.accumulator)
      hook(index);
  }
}

// Its memory may be another tensor's for a while, as in adversarial training.
bool GradientLink::fits(int index) const {
  const at::Tensor& tensor = parameters_[index].tensor;
  const at::Tensor& placeholder = parameters_[index].placeholder;
  return tensor.device() == device_ && tensor.dtype() == placeholder.dtype() &&
         tensor.sizes() == placeholder.sizes();
}

GradientLink::Sync GradientLink::set_sync(Sync sync) {
  const auto lock = enter();
  return std::exchange(sync_, sync);
}

bool GradientLink::take(int index, const at::Tensor& gradient, double factor) {
  auto lock = enter();
  Parameter& parameter = parameters_[index];
  const at::Tensor tensor = parameter.tensor;
  if (parameter.is_released || !fits(index)) return false;  // The next step says so.
  TORCH_CHECK(parameter.accumulator->post_hooks().empty(),
              "shoal: the model is wrapped in DistributedDataParallel, or something else waits for "
              "its gradients to be accumulated. shoal.optim averages the gradients itself: use the "
              "model without the wrapper, or use torch.optim with it.");
  if (!tensor.requires_grad()) return false;
  watch_backward();
  notice_assignment(index);
  show(index, false);
  has_lost_graph_ = has_lost_graph_ || gradient.requires_grad();

  if (is_deferring() || parameter.deferred.defined()) {
    const at::NoGradGuard no_grad;
    if (!parameter.deferred.defined()) {
      parameter.deferred = at::zeros_like(tensor, at::toOpMathType(tensor.scalar_type()));
    }
    parameter.deferred.add_(gradient, factor);
    has_deferred_ = true;
    if (!is_deferring()) deliver(index, std::exchange(parameter.deferred, {}).div_(factor), factor);
  } else {
    deliver(index, gradient, factor);
  }
  lock.unlock();
  const auto& user_hook = torch::autograd::impl::post_acc_grad_hooks(tensor);
  if (user_hook && !torch_runs_hooks_without_gradient()) (*user_hook)(tensor);
  return true;
}

void GradientLink::deliver(int index, const at::Tensor& gradient, double factor) {
  const bool can_keep = is_autograds_alone(gradient);
  at::Tensor flat = parameters_[index].dense_gradient(gradient);
  if (!can_keep && gradient.has_storage() && flat.is_alias_of(gradient)) flat = flat.clone();
  pass_factor_ = factor;
  reducer().deliver(tensors_->wrap(index, std::move(flat)), factor);
}

// In the open pass, since each backward call must make one pass on every rank.
void GradientLink::deliver_deferred() {
  if (!std::exchange(has_deferred_, false)) return;
  const double factor = watched_tasks_.empty() ? 1 : pass_factor_.value_or(1);
  for (const int index : indices()) {
    at::Tensor sum = std::exchange(parameters_[index].deferred, {});
    if (sum.defined()) deliver(index, factor == 1 ? sum : sum.div_(factor), factor);
  }
}

void GradientLink::watch_backward() {
  if (watched_tasks_.contains(torch::autograd::get_current_graph_task_id())) return;
  notice_changes();
  if (watched_tasks_.empty()) {
    reducer().end_pass();  // That of the edited gradients.
    pass_factor_.reset();
    has_lost_graph_ = false;
  }
  watched_tasks_.insert(torch::autograd::get_current_graph_task_id());
  for (const int index : indices()) {
    const Parameter& parameter = parameters_[index];
    const bool may_get_one = parameter.is_linked() && parameter.tensor.requires_grad();
    if (may_get_one && !parameter.is_shown && fits(index)) show(index, true);
  }
  has_synced_too_early_ =
      sync_ == Sync::no_sync && !is_deferring() && core_.groups().data->size() > 1;
  guesses_.clear();
  torch::autograd::Engine::get_default_engine().queue_callback([owner = weak_from_this()] {
    if (const auto link = owner.lock()) translating_errors([&] { link->backward_ended(); });
  });
}

// Reentrant checkpointing runs a backward call inside a node of another. The outer call's end can
// be asked for only from within it, which the nodes that come next are.
void GradientLink::backward_ended() {
  const auto lock = enter();
  if (const auto outer_node = torch::autograd::get_current_node()) {
    for (const torch::autograd::Edge& edge : outer_node->next_edges()) {
      if (edge.is_valid())
        edge.function->add_pre_hook(std::make_unique<ResumeHook>(weak_from_this()));
    }
    return;
  }
  if (!is_deferring()) {
    deliver_deferred();
    const bool has_peers = core_.groups().data->size() > 1 && !core_.plan().buckets().empty();
    if (!pass_factor_ && has_peers) reducer().deliver_nothing();
  }
  watched_tasks_.clear();
  reducer().end_pass();
  release_unwanted_memory();
  links_to_drain[number_] = weak_from_this();
  // It runs after all the callbacks that have been asked for so far.
  torch::autograd::Engine::get_default_engine().queue_callback([] {
    for (const auto& [number, owner] : std::exchange(links_to_drain, {})) {
      if (const auto link = owner.lock()) translating_errors([&] { link->drain(); });
    }
  });
}

void GradientLink::drain() {
  auto lock = enter();
  reducer().drain();
  refresh_values(false);
  for (const int index : indices()) {
    if (parameters_[index].is_undecided && !parameters_[index].is_watched) decide(index);
  }
  lock.unlock();
  if (after_backward && sync_ == Sync::always) after_backward();
}

void GradientLink::flush() {
  watched_tasks_.clear();
  notice_changes();
  deliver_deferred();
  has_synced_too_early_ = has_lost_graph_ = false;
  guesses_.clear();
}

void GradientLink::after_step() {
  for (const int index : indices()) {
    if (!parameters_[index].is_linked()) continue;
    core_.shards().gradients().exists(index) ? show(index, false) : hide(index);
  }
  renew_hooks();
}

}  // namespace shoal::torch_binding
