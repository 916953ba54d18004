#include "optim/device_gradients.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "optim/device_weights.h"
#include "tensors.h"

namespace shoal::torch_binding {
namespace {

struct Arrival {
  at::Tensor flat;
  StreamMark made;
};

}  // namespace

training::LocalGradient DeviceGradients::wrap(int parameter, at::Tensor flat) const {
  side_.borrow(flat);
  const Input values = array_of(flat, false);
  return {parameter, values,
          std::make_shared<Arrival>(Arrival{std::move(flat), StreamMark(device_)})};
}

void DeviceGradients::grow() {
  const auto added = std::ssize(plan_.parameters()) - std::ssize(entries_);
  GradientStore::grow();
  factors_.resize(entries_.size());
  {
    const std::lock_guard lock(slices_->mutex);
    slices_->by_bucket.resize(plan_.buckets().size());
  }
  has_norms_.resize(entries_.size());
  const auto guard = side_.enter();
  returned_.precede();
  const at::Tensor rows = at::zeros({added, 2}, at::TensorOptions(at::kDouble).device(device_));
  norms_ = norms_.defined() ? at::cat({norms_, rows}) : rows;
  reduced_ = StreamMark(device_);
}

// All of a bucket in its wide type, with zeros for what this rank lacks.
at::Tensor DeviceGradients::pack(const training::Bucket& bucket,
                                 std::span<const training::LocalGradient> gradients,
                                 double factor) const {
  const bool is_double = bucket.type == DataType::float64;
  const auto options = at::TensorOptions(is_double ? at::kDouble : at::kFloat).device(device_);
  // With a dimension, it makes the product wide.
  const at::Tensor multiplier = at::full({1}, factor, options);
  at::Tensor whole = at::empty({static_cast<std::int64_t>(bucket.count)}, options);
  const bool is_single = bucket.members.size() == 1 && gradients.size() == 1;
  part_of(whole, {is_single ? gradients[0].values.count : 0, bucket.count}).zero_();
  for (const training::LocalGradient& gradient : gradients) {
    const auto& [flat, made] = *static_cast<const Arrival*>(gradient.owner.get());
    made.precede();
    at::Tensor part = part_of(whole, plan_.parameters()[gradient.parameter].in_bucket);
    is_single ? at::mul_out(part, flat, multiplier) : part.addcmul_(flat, multiplier);
  }
  return whole;
}

void DeviceGradients::reduce(int bucket, std::span<const training::LocalGradient> gradients,
                             double factor, const std::function<void()>& on_progress) {
  const at::NoGradGuard no_grad;
  const auto guard = side_.enter();
  returned_.precede();
  const std::vector<int>& members = plan_.buckets()[bucket].members;
  const bool adds = std::ranges::any_of(members, [&](int i) { return entries_[i].is_stored; });
  const std::lock_guard lock(slices_->mutex);
  at::Tensor& slice = slices_->by_bucket[bucket];
  if (!adds) slice.reset();
  const at::Tensor mean =
      group_.reduce_scatter(pack(plan_.buckets()[bucket], gradients, factor / group_.size()));
  if (adds) {
    for (const int member : members) settle(member);
    slice.add_(mean);
  } else {
    slice = mean;
  }
  for (const int member : members) {
    entries_[member] = {entries_[member].exists, true, 1};
    factors_[member].reset();
  }
  on_progress();
}

void DeviceGradients::measure() {
  const at::NoGradGuard no_grad;
  const auto guard = side_.enter();
  returned_.precede();
  const at::Tensor nothing = at::zeros({1}, at::TensorOptions(at::kFloat).device(device_));
  std::vector<at::Tensor> pieces(entries_.size(), nothing);
  for (int i = 0; i < std::ssize(entries_); ++i) {
    has_norms_[i] = entries_[i].is_stored;
    if (has_norms_[i] && plan_.parameters()[i].piece.count() != 0) pieces[i] = stored(i);
  }
  const at::Tensor measured = measure_each(pieces, kernel_);
  const at::Tensor squares = measured[0];
  const at::Tensor largest = measured[1];
  group_.all_reduce(squares, c10d::ReduceOp::SUM);
  group_.all_reduce(largest, c10d::ReduceOp::MAX);
  norms_ = at::stack({squares.sqrt(), at::where(squares.isnan(), squares, largest)}, 1);
  reduced_ = StreamMark(device_);
}

training::Range DeviceGradients::in_slice(int parameter) const {
  const training::Placement& placement = plan_.parameters()[parameter];
  const training::Range mine = plan_.slice(plan_.buckets()[placement.bucket], group_.rank());
  const training::Range part = placement.in_bucket.within(mine);
  return {part.first - mine.first, part.last - mine.first};
}

at::Tensor DeviceGradients::stored(int parameter) const {
  return part_of(slices_->by_bucket[plan_.parameters()[parameter].bucket], in_slice(parameter));
}

std::function<void(Output)> DeviceGradients::reader(int parameter) const {
  if (plan_.parameters()[parameter].shape.is_local) return {};
  return [slices = slices_, side = side_, bucket = plan_.parameters()[parameter].bucket,
          range = in_slice(parameter)](Output to) {
    const std::lock_guard lock(slices->mutex);
    const auto guard = side.enter();
    tensor_over(to).copy_(part_of(slices->by_bucket[bucket], range));
  };
}

at::Tensor DeviceGradients::scaled(int parameter, at::Tensor values, double factor) const {
  if (factors_[parameter].defined()) values = values.mul(factors_[parameter]);
  return factor == 1 ? values : values.mul(factor);
}

// Makes the piece's memory what its entry says it is.
void DeviceGradients::settle(int parameter) {
  const Entry& entry = entries_[parameter];
  const at::Tensor values = stored(parameter);
  if (!entry.is_stored) {
    values.zero_();
    return;
  }
  if (const at::Tensor& factor = factors_[parameter]; factor.defined()) {
    side_.borrow(factor);
    values.mul_(factor);
  }
  if (entry.factor != 1) values.mul_(entry.factor);
}

at::Tensor DeviceGradients::piece(int parameter) const {
  const auto factor = factor_of(parameter, {});
  return factor ? scaled(parameter, stored(parameter), *factor) : at::zeros_like(stored(parameter));
}

at::Tensor DeviceGradients::norms() const {
  at::Tensor rows = norms_;
  for (int i = 0; i < std::ssize(entries_); ++i) {
    const auto factor = factor_of(i, {});
    if (!has_norms_[i] || (factor == 1 && !factors_[i].defined())) continue;
    if (rows.is_same(norms_)) rows = norms_.clone();
    factor ? rows[i].copy_(scaled(i, norms_[i], *factor)) : rows[i].zero_();
  }
  return rows;
}

at::Tensor DeviceGradients::norm(int parameter, bool is_largest,
                                 const training::GradientEdit& edit) const {
  const auto factor = factor_of(parameter, edit);
  if (!factor) return at::zeros({}, norms_.options());
  return scaled(parameter, norms_[parameter][is_largest ? 1 : 0], *factor).abs();
}

void DeviceGradients::scale(int parameter, const at::Tensor& factor) {
  at::Tensor& product = factors_[parameter];
  product = product.defined() ? product.mul(factor) : factor.clone();
}

}  // namespace shoal::torch_binding
