#include "optim/offloaded_shards.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>

#include <ranges>

#include "tensors.h"

namespace shoal::torch_binding {
namespace {

training::HostOptions sending(training::HostOptions options, std::function<void(int)> send) {
  options.send_to_device = std::move(send);
  return options;
}

}  // namespace

OffloadedShards::OffloadedShards(training::Exchange& exchange, const training::Plan& plan,
                                 training::HostOptions options, c10::Device device)
    : HostTensors(exchange, plan,
                  sending(std::move(options), [this](int bucket) { send(bucket); })),
      device_(device) {}

// torch reuses such memory only when the copies that were started on it have ended.
at::Tensor OffloadedShards::pinned_like(const at::Tensor& flat) const {
  return at::empty(flat.sizes(),
                   at::TensorOptions(flat.scalar_type()).pinned_memory(!device_.is_cpu()));
}

at::Tensor OffloadedShards::start_fetching(const at::Tensor& flat) const {
  return pinned_like(flat).copy_(flat.detach(), true);
}

void OffloadedShards::take(std::span<const ParameterSpec> specs) {
  std::vector<at::Tensor> copies;
  std::vector<Input> values;
  for (const ParameterSpec& spec : specs) {
    const bool is_read = !spec.is_local && plan_.rank() == 0;
    values.push_back(is_read
                         ? array_of(copies.emplace_back(spec.flattened(spec.tensor).cpu()), false)
                         : Output());
  }
  fill(values);
  copies.clear();
  weights_.take(specs);
  const auto first_bucket = static_cast<int>(digests_.size());
  digests_.resize(plan_.buckets().size());
  for (int i = first_bucket; i < std::ssize(digests_); ++i) send(i);
}

training::LocalGradient OffloadedShards::wrap(int index, at::Tensor flat) {
  const StreamMark made(device_);
  const auto guard = side_.enter();
  made.precede();
  side_.borrow(flat);
  training::LocalGradient gradient = HostTensors::wrap(index, start_fetching(flat));
  gradient.await_values = [copied = StreamMark(device_)] { copied.await(); };
  return gradient;
}

// The update has the cores, so one thread fills the buffer.
void OffloadedShards::send(int bucket) {
  const at::Tensor& weights = weights_.bucket(bucket);
  const at::Tensor buffer = pinned_like(weights);
  std::copy_n(settled_bucket(bucket).data, buffer.nbytes(), array_of(buffer, true).data);
  weights.copy_(buffer, true);
  digests_[bucket] = digest_on_device(weights_.bucket(bucket));
}

at::Tensor OffloadedShards::norm(int index, bool is_largest, const training::GradientEdit& edit) {
  const auto norm = HostTensors::norm(index, is_largest, edit).item<double>();
  return at::full({}, norm, at::TensorOptions(at::kDouble).device(device_));
}

// An edit through .data leaves no trace but in a digest. This repeats the program's edits in the
// host's copy, where the ranks compare and adopt them.
void OffloadedShards::fetch_edits() {
  if (digests_.empty()) return;
  std::vector<at::Tensor> now;
  std::vector<at::Tensor> before;
  for (int i = 0; i < std::ssize(digests_); ++i) {
    now.push_back(digest_on_device(weights_.bucket(i)));
    before.push_back(digests_[i].defined() ? digests_[i] : now.back().bitwise_not());
  }
  const at::Tensor differs = at::stack(now).ne(at::stack(before)).cpu();
  for (int i = 0; i < std::ssize(digests_); ++i) {
    if (!differs.const_data_ptr<bool>()[i]) continue;
    tensor_over(visible_bucket(i)).copy_(weights_.bucket(i));
    digests_[i].reset();
  }
}

// A local parameter belongs to something else, such as FSDP2, so the host keeps no copy of it.
void OffloadedShards::stage(Locals& locals, const training::StepGuard& /*guard*/) {
  for (auto&& [local, tensors] : std::views::zip(locals.arrays, locals.tensors)) {
    tensors.on_device = std::exchange(tensors.weights, start_fetching(tensors.weights));
    local.weights = array_of(tensors.weights, true);
    if (!local.has_gradient) continue;
    tensors.gradient = start_fetching(tensors.gradient);
    local.gradient = array_of(tensors.gradient, false);
  }
  fetch_edits();
  StreamMark(device_).await();
}

void OffloadedShards::unstage(Locals& locals, bool has_updated) {
  for (auto&& [local, tensors] : std::views::zip(locals.arrays, locals.tensors)) {
    if (has_updated && local.has_gradient) tensors.on_device.copy_(tensors.weights, true);
  }
  for (int i = 0; i < std::ssize(digests_); ++i) {
    if (!digests_[i].defined()) digests_[i] = digest_on_device(weights_.bucket(i));
  }
}

}  // namespace shoal::torch_binding
