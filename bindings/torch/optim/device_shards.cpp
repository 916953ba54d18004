#include "optim/device_shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/fmin.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <ranges>

#include "kernels/api.h"
#include "tensors.h"

namespace shoal::torch_binding {
namespace {

using training::Slot;

std::size_t place_of(Slot slot) {
  return std::to_underlying(slot) - std::to_underlying(Slot::master);
}

const Locals::Tensors& tensors_of(const training::LocalParameter& local) {
  return *static_cast<const Locals::Tensors*>(local.tensors);
}

}  // namespace

void DeviceShards::grow(std::size_t /*bytes*/) {
  gradients_.grow();
  while (state_.size() < plan_.parameters().size()) state_.push_back(std::make_shared<State>());
}

void DeviceShards::take(std::span<const ParameterSpec> specs) {
  weights_.take(specs);
  gradients_.lend();
  for (; taken_buckets_ < std::ssize(plan_.buckets()); ++taken_buckets_) {
    group_.broadcast(weights_.bucket(taken_buckets_));
  }
  gradients_.take_back();
}

// Whoever asks for state has waited for the weights that the same update wrote.
training::ShardServer::Reader DeviceShards::reader(int parameter) const {
  return
      [state = state_[parameter], gradient = gradients_.reader(parameter)](Slot slot, Output to) {
        if (slot == Slot::gradient) return gradient(to);
        const std::lock_guard lock(state->mutex);
        const at::Tensor& kept = state->slots[place_of(slot)];
        if (!kept.defined()) {
          tensor_over(to).zero_();
        } else if (kept.scalar_type() == at::kByte) {
          training::unpack_moment(slot, array_of(kept.cpu(), false).data, to);
        } else {
          tensor_over(to).copy_(kept);
        }
      };
}

at::TensorOptions DeviceShards::wide_options(int parameter) const {
  const bool is_double = plan_.parameters()[parameter].shape.type == DataType::float64;
  return at::TensorOptions(is_double ? at::kDouble : at::kFloat).device(options_.device);
}

at::Tensor DeviceShards::state_piece(int index, Slot slot, bool is_needed) {
  const auto count = static_cast<std::int64_t>(plan_.parameters()[index].piece.count());
  const std::lock_guard lock(state_[index]->mutex);
  at::Tensor& kept = state_[index]->slots[place_of(slot)];
  if (kept.defined()) return kept;
  if (!is_needed) return at::zeros({1}, wide_options(index)).expand({count});
  if (!options_.pack_moments || !training::can_pack(slot)) {
    return kept = at::zeros({count}, wide_options(index));
  }
  // The kernels work on whole blocks.
  const auto bytes = static_cast<std::int64_t>(kernels::packed_bytes(
      kernels::Packing::first_moment, round_up(count, kernels::packed_block)));
  return kept = at::zeros({bytes}, wide_options(index).dtype(at::kByte));
}

void DeviceShards::pack_moment(int index, Slot slot, Input values) {
  const at::Tensor kept = state_piece(index, slot, true);
  const at::Tensor packed = at::zeros(kept.sizes(), at::kByte);
  training::pack_moment(slot, values, array_of(packed, true).data);
  kept.copy_(packed);
}

at::Tensor DeviceShards::norm(int index, bool is_largest, const training::GradientEdit& edit) {
  gradients_.lend();
  at::Tensor norm = gradients_.norm(index, is_largest, edit);
  gradients_.take_back();
  return norm;
}

// Edits that are still to be applied give the same result after this one.
bool DeviceShards::scale_on_device(int index, const at::Tensor& factor,
                                   training::Reducer& reducer) {
  if (factor.device() != options_.device) return false;
  reducer.edit(index, {.unseen_factors = 1});
  reducer.finish_passes();
  gradients_.scale(index, factor);
  gradients_.take_back();
  return true;
}

void DeviceShards::synchronize() {
  gradients_.lend();
  StreamMark(options_.device).await();
}

void DeviceShards::stage(Locals& locals, const training::StepGuard& guard) {
  guard_ = &guard;
  for (auto&& [local, tensors] : std::views::zip(locals.arrays, locals.tensors)) {
    local.tensors = &tensors;
  }
}

std::vector<at::Tensor> DeviceShards::digests() const {
  std::vector<at::Tensor> all;
  for (int i = 0; i < taken_buckets_; ++i) all.push_back(digest_on_device(weights_.bucket(i)));
  return all;
}

// The ranks also compare what must be the same on all: their gradients' norms, then each bucket.
void DeviceShards::measure(std::span<const training::LocalParameter> locals) {
  gradients_.lend();
  const at::Tensor norms = gradients_.norms();
  std::map<double, std::vector<at::Tensor>> by_weight;
  for (const training::LocalParameter& local : locals) {
    if (local.gradient.count != 0)
      by_weight[local.norm_weight].push_back(tensors_of(local).gradient);
  }
  at::Tensor squares = at::zeros({}, norms.options());
  for (const auto& [weight, gradients] : by_weight) {
    squares.add_(sum_of_squares(gradients, options_.measure_kernel), weight);
  }

  findings_.clear();
  if (group_.size() > 1) {
    std::vector<at::Tensor> mine = digests();
    mine.insert(mine.begin(), {squares.view(at::kLong), norms.view(at::kLong).sum()});
    const at::Tensor rows = at::stack(mine).repeat({group_.size(), 1});
    group_.all_gather(rows.view(-1));
    const at::Tensor compared = rows.slice(1, 1);
    const auto [differs, place] = compared.ne(compared[0]).to(at::kDouble).view(-1).max(0);
    findings_ = {differs, place.to(at::kDouble)};
    squares = rows.select(1, 0).view(at::kDouble).sum();
  }
  norm_ = squares.add(norms.select(1, 0).square().sum()).sqrt_();
}

void DeviceShards::clip(std::optional<double> max_norm) {
  const at::Tensor is_bad = norm_.isfinite().logical_not();
  skip_ = is_bad.to(at::kFloat);
  factor_ = at::ones_like(norm_);
  if (max_norm) {
    const at::Tensor bound = at::full_like(norm_, *max_norm);
    factor_ = at::fmin(factor_, bound.div_(norm_.add(training::ClippedOnHost::clip_epsilon)));
  }
  if (!guard_->scale_is_dynamic) return;
  const auto scale_after = [&](bool is_finite) {
    training::StepGuard next = *guard_;
    next.record(is_finite);
    return next.loss_scale;
  };
  next_scale_ = at::full_like(skip_, scale_after(true)).masked_fill_(is_bad, scale_after(false));
}

at::Tensor DeviceShards::weights_of(const training::Update& update) const {
  return update.local ? tensors_of(*update.local).weights : weights_.piece(update.parameter);
}

void DeviceShards::update(std::span<const training::Update> updates,
                          std::span<const kernels::UpdateSettings> settings) {
  std::vector<DevicePiece> pieces;
  for (const training::Update& update : updates) {
    const int i = update.parameter;
    const kernels::UpdateSettings& own = settings[update.group];
    const bool is_adam = own.rule == kernels::Rule::adam;
    const auto kept = [&](Slot slot, bool is_needed) {
      return is_needed ? state_piece(i, slot, true) : at::Tensor();
    };
    const at::Tensor weights = weights_of(update);
    pieces.push_back(
        {update.group,
         update.step,
         i,
         plan_.parameters()[i].piece.first,
         weights,
         update.local ? tensors_of(*update.local).gradient : gradients_.piece(i),
         {kept(Slot::master, weights.element_size() == 2),
          kept(Slot::first_moment, is_adam || own.beta1 != 0), kept(Slot::second_moment, is_adam),
          kept(Slot::largest_second_moment, own.amsgrad)}});
  }
  options_.rule(pieces, settings, factor_, skip_);
}

void DeviceShards::publish(std::span<const int> buckets) {
  for (const int bucket : buckets) group_.all_gather(weights_.bucket(bucket));
  gradients_.take_back();
  findings_.insert(findings_.begin(), {norm_, factor_, skip_.to(at::kDouble)});
  const auto pinned = at::TensorOptions(at::kDouble).pinned_memory(!options_.device.is_cpu());
  report_ = at::empty({std::ssize(findings_)}, pinned).copy_(at::stack(findings_), true);
  reported_ = StreamMark(options_.device);
}

// It waits for the step, and for nothing that was queued since.
training::Outcome DeviceShards::outcome() {
  reported_.await();
  next_scale_.reset();
  const std::span report(report_.const_data_ptr<double>(), report_.numel());
  training::Outcome outcome{report[0], report[1], report[2] != 0};
  if (report.size() > 3 && report[3] != 0) {
    const auto [rank, place] = std::div(static_cast<int>(report[4]), taken_buckets_ + 1);
    outcome.divergence = {rank, place == 0 ? std::nullopt : std::optional(place - 1)};
  }
  return outcome;
}

void DeviceShards::settle(training::Exchange& exchange, std::span<const training::Update> trained) {
  if (group_.size() > 1 && taken_buckets_ != 0) {
    const at::Tensor of_buckets = at::stack(digests()).cpu();
    std::vector<std::int64_t> of_parameters(plan_.parameters().size());
    for (int i = 0; i < taken_buckets_; ++i) {
      of_parameters[plan_.buckets()[i].members.front()] =
          of_buckets.const_data_ptr<std::int64_t>()[i];
    }
    training::require_same_weights(exchange, of_parameters, true);
  }
  // A weight that is not its master's rounding has been edited, and replaces it.
  for (const training::Update& update : trained) {
    const at::Tensor weights = weights_of(update);
    if (weights.element_size() != 2) continue;
    const at::Tensor master = state_piece(update.parameter, Slot::master, true);
    master.copy_(at::where(master.to(weights.scalar_type()).eq(weights), master, weights));
  }
}

void DeviceShards::publish_all(training::Exchange& /*exchange*/) {
  for (int i = 0; i < taken_buckets_; ++i) group_.all_gather(weights_.bucket(i));
}

}  // namespace shoal::torch_binding
