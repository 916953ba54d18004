#include "optim/device_optimizer.h"

namespace shoal::torch_binding {

DeviceOptimizer::DeviceOptimizer(std::unique_ptr<training::Exchange> exchange,
                                 c10::intrusive_ptr<c10d::ProcessGroup> group, c10::Device device,
                                 bool packs_moments)
    : TorchOptimizer(device, exchange->size() > 1),
      group_(std::move(group)),
      core_(std::move(exchange), plan_, gradients_, packs_moments, check_python_interrupt) {}

void DeviceOptimizer::take(std::span<const training::ParameterShape> shapes,
                           std::span<const ParameterSpec> specs) {
  const auto first_bucket = static_cast<int>(plan_.buckets().size());
  core_.add(shapes);
  auto index = static_cast<int>(parameters_.size());
  for (const ParameterSpec& spec : specs) {
    if (spec.placeholder) move(spec, weights_.place(index, flattened(spec.tensor, spec)));
    ++index;
  }
  gradients_.lend();
  for (int i = first_bucket; i < std::ssize(plan_.buckets()); ++i) {
    group_.broadcast(weights_.bucket(i));
  }
  gradients_.take_back();
}

DeviceOptimizer::Step DeviceOptimizer::begin_step(
    const std::vector<kernels::UpdateSettings>& settings, std::optional<double> max_norm) {
  const auto lock = enter();
  training::StepRequest request = prepare_request();
  request.settings = settings;
  request.max_norm = max_norm;
  orders_ = core_.begin(request);
  gradients_.lend();
  Step step{{}, gradients_.norms(), orders_.scale_if_finite, orders_.scale_if_skipped};
  for (const auto& [index, count] : orders_.updates) {
    const Parameter& parameter = parameters_[index];
    step.updates.push_back(
        {index, count, weights_piece(index),
         parameter.placeholder ? gradients_.piece(index) : parameter.flat_gradient.detach()});
  }
  drop_request();
  return step;
}

void DeviceOptimizer::end_step() {
  const auto lock = enter();
  for (const int bucket : orders_.buckets) group_.all_gather(weights_.bucket(bucket));
  gradients_.take_back();
  show_placeholders();
  for (const auto& update : orders_.updates) mark_changed(update.first);
}

void DeviceOptimizer::begin_checkpoint() {
  const auto lock = enter();
  core_.begin_checkpoint(prepare_request());
  drop_request();
  gradients_.lend();
}

void DeviceOptimizer::end_checkpoint() {
  const auto lock = enter();
  for (int i = 0; i < std::ssize(plan_.buckets()); ++i) group_.all_gather(weights_.bucket(i));
  gradients_.take_back();
}

at::Tensor DeviceOptimizer::gather(const at::Tensor& mine) {
  const at::Tensor rows = mine.repeat({group_.size()});
  group_.all_gather(rows);
  return rows.view({group_.size(), -1});
}

std::vector<at::Tensor> DeviceOptimizer::fingerprints() const {
  std::vector<at::Tensor> sums;
  for (int i = 0; i < std::ssize(plan_.buckets()); ++i) {
    sums.push_back(weights_.bucket(i).view(at::kLong).sum());
  }
  return sums;
}

void DeviceOptimizer::refuse_unequal_bucket(int bucket, int rank) {
  const std::vector<int>& members = plan_.buckets().at(bucket).members;
  training::refuse_unequal_edits(members.front(), rank, members.size() > 1);
}

at::Tensor DeviceOptimizer::find_norm(int index, bool is_largest) {
  const training::GradientEdit edit = reducer().await_magnitude(index);
  gradients_.lend();
  at::Tensor norm = gradients_.norm(index, is_largest, edit);
  gradients_.take_back();
  return norm;
}

// Edits that are still to be applied give the same result after this one.
void DeviceOptimizer::scale_by(int index, const at::Tensor& factor) {
  if (factor.device() != device_) return TorchOptimizer::scale_by(index, factor);
  const auto lock = enter();
  const at::NoGradGuard no_grad;
  if (const at::Tensor& sum = parameters_.at(index).deferred; sum.defined()) sum.mul_(factor);
  reducer().edit(index, {.unseen_factors = 1});
  reducer().finish_passes();
  gradients_.lend();
  gradients_.scale(index, factor);
  gradients_.take_back();
}

}  // namespace shoal::torch_binding
