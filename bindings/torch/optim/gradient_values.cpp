// The side of GradientLink that faces the program: what it reads from .grad, and does to it.

#include <ATen/OpMathType.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <torch/csrc/autograd/graph_task.h>

#include "backend/backend.h"
#include "errors.h"
#include "optim/gradient_link.h"
#include "tensors.h"

namespace shoal::torch_binding {
namespace {

using training::GradientEdit;

bool is_in_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

at::Tensor norm_of(const at::Tensor& values, double order) {
  return at::linalg_vector_norm(values.to_dense(), order, std::nullopt, false, at::kDouble);
}

bool is_shared(const at::Tensor& values) {
  return values.use_count() > 1 || !values.has_storage() || values.storage().use_count() > 1;
}

}  // namespace

at::Tensor values_of(GradientCell& cell) {
  if (const auto link = cell.link.lock()) return link->values(cell.index);
  if (!cell.values.defined()) {
    TORCH_CHECK(
        cell.fetch,
        "shoal: this .grad was lost with its optimizer, which had failed. Call zero_grad().");
    cell.values = cell.fetch();
    cell.fetch = nullptr;
  }
  return cell.values.alias();
}

void GradientLink::make_placeholder(int index) {
  Parameter& parameter = parameters_[index];
  const at::Tensor& like =
      parameter.placeholder.defined() ? parameter.placeholder : parameter.tensor;
  parameter.cell = std::make_shared<GradientCell>(
      weak_from_this(), index,
      decltype(GradientCell::parameter)(parameter.tensor.getIntrusivePtr()));
  parameter.placeholder = make_wrapper_(like);
  attach_cell(parameter.placeholder, parameter.cell);
}

void GradientLink::show(int index, bool is_undecided) {
  Parameter& parameter = parameters_[index];
  parameter.grad() = parameter.placeholder;
  parameter.is_shown = true;
  parameter.is_undecided = is_undecided;
  parameter.watch->plain = is_undecided ? nullptr : parameter.placeholder.unsafeGetTensorImpl();
}

void GradientLink::hide(int index) {
  Parameter& parameter = parameters_[index];
  if (std::exchange(parameter.is_shown, false)) parameter.grad().reset();
  parameter.is_undecided = false;
}

// If the others cannot come, the answer is this rank's own. While gradients are held back, theirs
// cannot be known, and clipping must not pass over a parameter that they have used.
void GradientLink::decide(int index) {
  if (has_deferred_) return;
  const bool is_known = reducer().finish_passes(GiveUp::on_deadlock);
  const bool exists = is_known && core_.shards().gradients().exists(index) &&
                      reducer().pending_edit(index).kind != GradientEdit::Kind::discard;
  exists ? show(index, false) : hide(index);
}

void GradientLink::before_read(int index) {
  if (fork_depth_ != fork_depth()) return;
  without_gil([&] {
    const auto lock = enter();
    if (parameters_[index].is_released || !fits(index) || is_in_backward()) return;
    try {
      notice_assignment(index);
      if (parameters_[index].is_undecided) decide(index);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the reducer throws it at any use
    }
  });
}

// A .grad that is no longer our placeholder has been cleared, or replaced by another gradient.
void GradientLink::notice_assignment(int index) {
  Parameter& parameter = parameters_[index];
  if (parameter.is_shown ? parameter.grad().is_same(parameter.placeholder)
                         : !parameter.grad().defined()) {
    return;
  }
  const auto assigned_cell = cell_of(parameter.grad());
  if (assigned_cell == parameter.cell) return show(index, false);
  at::Tensor assigned = assigned_cell ? values_of(*assigned_cell) : parameter.grad();
  TORCH_CHECK(!assigned.defined() || !assigned.key_set().has(c10::DispatchKey::Python),
              "shoal: a parameter's .grad has been set to a tensor subclass");

  if (parameter.is_shown) {
    if (is_held(parameter.placeholder, 1)) {
      if (!parameter.cell->values.defined()) parameter.cell->values = promise(index)();
      parameter.cell->link.reset();
      make_placeholder(index);
    }
    parameter.is_shown = parameter.is_undecided = false;
    parameter.deferred.reset();
    reducer().edit(index, {GradientEdit::Kind::discard});
  }
  GradientCell& cell = *parameter.cell;
  cell.is_edited = cell.may_differ = assigned.defined();
  cell.values = assigned.defined() ? assigned.detach() : assigned;
  if (assigned.defined()) show(index, false);
}

// All fetches come first, since each would end the pass that the edited values go into.
void GradientLink::notice_changes(bool keeps_values) {
  std::vector<int> edited;
  for (const int index : indices()) {
    Parameter& parameter = parameters_[index];
    if (!parameter.is_linked() || !fits(index)) continue;
    notice_assignment(index);
    GradientCell& cell = *parameter.cell;
    if (cell.find_edit()) {
      edited.push_back(index);
      parameter.deferred.reset();
      reducer().edit(index, {GradientEdit::Kind::discard});
    } else if (cell.values.defined() && !keeps_values && !is_shared(cell.values)) {
      cell.values.reset();
      cell.may_differ = false;
    }
  }
  for (const int index : edited) {
    GradientCell& cell = *parameters_[index].cell;
    if (keeps_values || is_shared(cell.values)) {
      deliver(index, cell.values.clone(), 1);
      cell.mark_clean();
    } else {
      deliver(index, std::exchange(cell.values, {}), 1);
      cell.is_edited = cell.may_differ = false;
    }
  }
}

// Needs neither this object nor its optimizer, for as long as no further gradient is reduced.
std::function<at::Tensor()> GradientLink::promise(int index) {
  const Parameter& parameter = parameters_[index];
  const GradientEdit edit = reducer().await_gradient(index);
  tensors_->synchronize();
  const at::Tensor& like = parameter.placeholder;
  return [index, server = core_.server(), pieces = core_.plan().pieces(index),
          factor = core_.shards().gradients().factor_of(index, edit),
          on_device = tensors_->factor_on_device(index), deferred = parameter.deferred,
          sizes = like.sizes().vec(), strides = like.strides().vec(),
          options = at::TensorOptions(like.dtype()).device(device_)] {
    const at::NoGradGuard no_grad;
    const c10::InferenceMode ordinary_tensors(false);
    at::Tensor whole =
        at::empty_strided(sizes, strides, at::toOpMathType(options.dtype().toScalarType()));
    if (factor) {
      server->fetch(index, training::Slot::gradient, pieces, array_of(whole, true));
      whole = whole.to(options.device());
      if (on_device.defined()) whole.mul_(on_device);
      if (*factor != 1) whole.mul_(*factor);
    } else {
      whole = whole.zero_().to(options.device());
    }
    if (deferred.defined()) whole.add_(deferred);
    return whole.to(options.dtype());
  };
}

// Brings up to date the values that the program holds, and drops the others.
void GradientLink::refresh_values(bool only_differing) {
  for (const int index : indices()) {
    if (!parameters_[index].is_linked()) continue;
    GradientCell& cell = *parameters_[index].cell;
    if (!cell.values.defined() || cell.is_edited || (only_differing && !cell.may_differ)) continue;
    cell.may_differ = false;
    if (!is_shared(cell.values) || cell.values.layout() != at::kStrided) {
      cell.values.reset();
      continue;
    }
    cell.values.copy_(promise(index)());
    cell.mark_clean();
  }
}

void GradientLink::require_whole_gradient() const {
  TORCH_CHECK(!is_in_backward(),
              "shoal: a sharded gradient is not known until backward has ended. To see or change "
              "a rank's own values during backward, use parameter.register_hook().");
  TORCH_CHECK(!has_lost_graph_ || !at::GradMode::is_enabled(),
              "shoal: a sharded .grad has no graph, even after backward(create_graph=True). To "
              "differentiate a gradient, get it from torch.autograd.grad(). To read it, use "
              "torch.no_grad().");
}

at::Tensor GradientLink::values(int index) {
  const auto lock = enter();
  GradientCell& cell = *parameters_[index].cell;
  require_whole_gradient();
  TORCH_CHECK(!has_synced_too_early_ || cell.is_edited,
              "shoal: ranks that share memory average their gradients inside no_sync() too, so "
              "this rank's own sum is gone. Read .grad after the backward call outside no_sync(), "
              "or use parameter.register_hook().");
  if (!cell.values.defined()) {
    cell.values = promise(index)();
    cell.mark_clean();
  }
  return cell.values.layout() == at::kStrided ? cell.values.alias() : cell.values;
}

void GradientLink::average_edits() {
  guesses_.clear();
  notice_changes(true);
  deliver_deferred();
  reducer().finish_passes();
  refresh_values(true);
}

void GradientLink::average(int index) {
  const auto lock = enter();
  require_whole_gradient();
  GradientCell& cell = *parameters_[index].cell;
  cell.find_edit();
  if (cell.may_differ) average_edits();
}

// Values that may differ are averaged first, since the norm may be for clipping. But it may also be
// for one rank's log, and then the other ranks do not come.
at::Tensor GradientLink::norm(int index, double order) {
  const auto lock = enter();
  require_whole_gradient();
  const auto cell = parameters_[index].cell;
  const auto own_norm = [&] { return norm_of(cell->values, order); };
  cell->find_edit();
  if (cell->may_differ) {
    const Presence presence = reducer().probe_peers(GiveUp::on_stall);
    if (presence == Presence::some_late) guesses_.emplace_back(index, order, own_norm());
    if (presence != Presence::all) return own_norm();
    average_edits();
  }
  if (cell->is_edited) return own_norm();
  if (has_deferred_) {
    notice_changes();
    deliver_deferred();
  }
  if (cell->link.expired()) return own_norm();
  return norm_of_mean(index, order);
}

at::Tensor GradientLink::norm_of_mean(int index, double order) {
  if (order != 2 && order != INFINITY) return norm_of(promise(index)(), order);
  return tensors_->norm(index, order != 2, reducer().await_gradient(index));
}

void GradientLink::check_guesses() {
  const auto guesses = std::exchange(guesses_, {});
  if (guesses.empty() || reducer().probe_peers(GiveUp::never) != Presence::all) return;
  average_edits();
  for (const auto& [index, order, guess] : guesses) {
    const at::Tensor norm = norm_of_mean(index, order);
    TORCH_CHECK(norm.allclose(guess, 1e-5, 0, true),
                "shoal: a gradient that was assigned or edited differs between the ranks, and the "
                "others came too late for its norm to be that of their mean. Call dist.barrier() "
                "before clipping, or give the optimizer max_grad_norm.");
  }
}

void GradientLink::scale(int index, const at::Tensor& factor, bool is_number) {
  const auto lock = enter();
  const at::NoGradGuard no_grad;
  if (!is_number) check_guesses();
  const Parameter& parameter = parameters_[index];
  GradientCell& cell = *parameter.cell;
  const bool is_edited = cell.find_edit();
  if (cell.values.defined()) cell.values.mul_(factor);
  if (is_edited) return;
  if (cell.values.defined()) cell.mark_clean();
  if (parameter.deferred.defined()) parameter.deferred.mul_(factor);
  if (is_number || !tensors_->scale_on_device(index, factor, reducer())) {
    reducer().edit(index, {GradientEdit::Kind::scale, factor.item<double>()});
  }
}

void GradientLink::zero(int index) {
  const auto lock = enter();
  const Parameter& parameter = parameters_[index];
  GradientCell& cell = *parameter.cell;
  const bool is_edited = cell.find_edit();
  cell.may_differ = false;
  if (cell.values.defined()) cell.values.zero_();
  if (is_edited) return;
  if (cell.values.defined()) cell.mark_clean();
  if (parameter.deferred.defined()) parameter.deferred.zero_();
  reducer().edit(index, {GradientEdit::Kind::zero});
}

void GradientLink::release(int index) {
  const auto lock = enter();
  Parameter& parameter = parameters_[index];
  if (parameter.is_undecided && parameter.grad().is_same(parameter.placeholder)) decide(index);
  GradientCell& cell = *parameter.cell;
  const bool is_shown = cell_of(parameter.grad()) == parameter.cell;
  const bool is_wanted = is_shown || (parameter.is_shown && is_held(parameter.placeholder, 1));
  if (is_wanted && !cell.values.defined()) cell.values = promise(index)();
  if (is_shown) parameter.grad() = cell.values;
  cell.link.reset();
  parameter.is_released = true;
  parameter.deferred.reset();
}

// The ranks drop their optimizers at different moments, so this must not wait for long.
void GradientLink::retire() {
  const auto lock = enter();
  try {
    if (!reducer().finish_passes(GiveUp::on_stall)) return;
    for (const int index : indices()) {
      Parameter& parameter = parameters_[index];
      if (!parameter.is_linked() || !parameter.is_shown) continue;
      if (parameter.is_undecided && parameter.grad().is_same(parameter.placeholder)) decide(index);
      if (is_held(parameter.placeholder, 1)) parameter.cell->fetch = promise(index);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a read says that it is lost
  }
}

}  // namespace shoal::torch_binding
