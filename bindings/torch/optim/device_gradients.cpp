#include "optim/device_gradients.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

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
  slices_.resize(plan_.buckets().size());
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
  if (!adds) slices_[bucket].reset();
  const at::Tensor mean =
      group_.reduce_scatter(pack(plan_.buckets()[bucket], gradients, factor / group_.size()));
  if (adds) {
    for (const int member : members) settle(member);
    slices_[bucket].add_(mean);
  } else {
    slices_[bucket] = mean;
  }
  for (const int member : members) entries_[member] = {entries_[member].exists, true, 1};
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

at::Tensor DeviceGradients::stored(int parameter) const {
  const training::Placement& placement = plan_.parameters()[parameter];
  const training::Range mine = plan_.slice(plan_.buckets()[placement.bucket], group_.rank());
  const training::Range part = placement.in_bucket.within(mine);
  return part_of(slices_[placement.bucket], {part.first - mine.first, part.last - mine.first});
}

// Makes the piece's memory and its norms what the ledger says they are.
void DeviceGradients::settle(int parameter) {
  Entry& entry = entries_[parameter];
  if (!entry.is_stored) {
    stored(parameter).zero_();
    if (has_norms_[parameter]) norms_[parameter].zero_();
    has_norms_[parameter] = false;
  } else if (entry.factor != 1) {
    stored(parameter).mul_(entry.factor);
    norms_[parameter].mul_(entry.factor);
  }
  entry = {entry.exists, true, 1};
}

at::Tensor DeviceGradients::piece(int parameter) {
  settle(parameter);
  return stored(parameter);
}

const at::Tensor& DeviceGradients::norms() {
  for (int i = 0; i < std::ssize(entries_); ++i) {
    if (has_norms_[i]) settle(i);
  }
  return norms_;
}

at::Tensor DeviceGradients::norm(int parameter, bool is_largest,
                                 const training::GradientEdit& edit) const {
  const Entry& entry = entries_[parameter];
  if (!entry.exists || !entry.is_stored || edit.kind != training::GradientEdit::Kind::scale) {
    return at::zeros({}, norms_.options());
  }
  return norms_[parameter][is_largest ? 1 : 0].mul(entry.factor * edit.factor).abs_();
}

void DeviceGradients::scale(int parameter, const at::Tensor& factor) {
  if (!entries_[parameter].exists || !entries_[parameter].is_stored) return;
  stored(parameter).mul_(factor);
  norms_[parameter].mul_(factor);
}

}  // namespace shoal::torch_binding
