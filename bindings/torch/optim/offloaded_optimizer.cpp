#include "optim/offloaded_optimizer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "tensors.h"

namespace shoal::torch_binding {
namespace {

training::OptimizerOptions sending(training::OptimizerOptions options,
                                   std::function<void(int)> send) {
  options.send_to_device = std::move(send);
  return options;
}

}  // namespace

OffloadedOptimizer::OffloadedOptimizer(std::unique_ptr<training::Exchange> exchange,
                                       training::OptimizerOptions options, c10::Device device)
    : HostOptimizer(std::move(exchange),
                    sending(std::move(options), [this](int bucket) { send(bucket); }), device) {}

// torch reuses such memory only when the copies that were started on it have ended.
at::Tensor OffloadedOptimizer::pinned_like(const at::Tensor& flat) const {
  return at::empty(flat.sizes(),
                   at::TensorOptions(flat.scalar_type()).pinned_memory(!device_.is_cpu()));
}

at::Tensor OffloadedOptimizer::start_fetching(const at::Tensor& flat) const {
  return pinned_like(flat).copy_(flat.detach(), true);
}

void OffloadedOptimizer::take(std::span<const training::ParameterShape> shapes,
                              std::span<const ParameterSpec> specs) {
  std::vector<at::Tensor> copies;
  std::vector<Input> values;
  for (const ParameterSpec& spec : specs) {
    const bool is_read = spec.placeholder && plan().rank() == 0;
    values.push_back(is_read
                         ? array_of(copies.emplace_back(flattened(spec.tensor, spec).cpu()), false)
                         : Output());
  }
  core_.add(shapes, values);
  copies.clear();
  auto index = static_cast<int>(parameters_.size());
  for (const ParameterSpec& spec : specs) {
    if (spec.placeholder) move(spec, weights_.place(index, flattened(spec.tensor, spec)));
    ++index;
  }
  const auto first_bucket = static_cast<int>(fingerprints_.size());
  fingerprints_.resize(plan().buckets().size());
  for (int i = first_bucket; i < std::ssize(fingerprints_); ++i) send(i);
}

training::LocalGradient OffloadedOptimizer::wrap(int index, at::Tensor flat) {
  const StreamMark made(device_);
  const auto guard = side_.enter();
  made.precede();
  side_.borrow(flat);
  training::LocalGradient gradient = HostOptimizer::wrap(index, start_fetching(flat));
  gradient.await_values = [copied = StreamMark(device_)] { copied.await(); };
  return gradient;
}

// The update has the cores, so one thread fills the buffer.
void OffloadedOptimizer::send(int bucket) {
  const at::Tensor& weights = weights_.bucket(bucket);
  const at::Tensor buffer = pinned_like(weights);
  std::copy_n(core_.settled_bucket(bucket).data, buffer.nbytes(), array_of(buffer, true).data);
  weights.copy_(buffer, true);
  fingerprints_[bucket] = fingerprint(bucket);
}

// Fletcher's two sums. An edit through .data leaves no other trace.
at::Tensor OffloadedOptimizer::fingerprint(int bucket) const {
  const at::Tensor words = weights_.bucket(bucket).view(at::kLong);
  return at::stack({words.sum(), words.cumsum(0).sum()});
}

// Repeats the program's edits in the host's copy, where the ranks compare and adopt them.
void OffloadedOptimizer::fetch_edits() {
  if (fingerprints_.empty()) return;
  std::vector<at::Tensor> now;
  std::vector<at::Tensor> before;
  for (int i = 0; i < std::ssize(fingerprints_); ++i) {
    now.push_back(fingerprint(i));
    before.push_back(fingerprints_[i].defined() ? fingerprints_[i] : now.back().bitwise_not());
  }
  const at::Tensor differs = at::stack(now).ne(at::stack(before)).any(1).cpu();
  for (int i = 0; i < std::ssize(fingerprints_); ++i) {
    if (!differs.const_data_ptr<bool>()[i]) continue;
    tensor_over(core_.visible_bucket(i)).copy_(weights_.bucket(i));
    fingerprints_[i].reset();
  }
}

// A local parameter belongs to something else, such as FSDP2, so the host keeps no copy of it.
void OffloadedOptimizer::fetch(bool is_step) {
  local_weights_.clear();
  for (training::LocalParameter& local : locals_) {
    if (is_step && !local.has_gradient) continue;
    const at::Tensor weights = start_fetching(weights_piece(local.parameter));
    local_weights_.emplace_back(local.parameter, weights);
    local.weights = array_of(weights, true);
    if (!is_step) continue;
    at::Tensor& gradient = parameters_[local.parameter].flat_gradient;
    gradient = start_fetching(gradient);
    local.gradient = array_of(gradient, false);
  }
  fetch_edits();
  StreamMark(device_).await();
}

void OffloadedOptimizer::give_back(bool has_updated) {
  for (const auto& [index, weights] : std::exchange(local_weights_, {})) {
    if (has_updated) weights_piece(index).copy_(weights, true);
  }
  for (int i = 0; i < std::ssize(fingerprints_); ++i) {
    if (!fingerprints_[i].defined()) fingerprints_[i] = fingerprint(i);
  }
}

}  // namespace shoal::torch_binding
