#pragma once

#include "optim/parameter.h"
#include "training/api.h"

namespace shoal::torch_binding {

// One of torch's optimizers, for which there is no kernel.
struct ForeignRule {
  std::function<std::vector<at::Tensor>()> weights;  // Those that all ranks must have alike.
  std::function<double()> squares;                   // This rank's part of the gradient's.
  std::function<void(double clip_factor)> update;
};

// No shards at all: each rank has whole tensors and an averaged gradient, and runs a ForeignRule.
class ReplicatedShards final : public training::ClippedOnHost, training::GradientStore {
 public:
  ReplicatedShards(training::Exchange& exchange, const training::Plan& plan, ForeignRule rule)
      : GradientStore(plan), exchange_(exchange), rule_(std::move(rule)) {}

  void adopt_changes(training::Exchange& exchange, training::WeightChanges /*anywhere*/,
                     bool overwriting) override {
    if (exchange.size() == 1 || overwriting) return;
    std::vector<std::int64_t> digests;
    for (const at::Tensor& weights : rule_.weights()) {
      digests.push_back(static_cast<std::int64_t>(digest_of(weights)));
    }
    training::require_same_weights(exchange, digests);
  }

  void measure(std::span<const training::LocalParameter> /*locals*/) override {
    squares_ = std::ranges::fold_left(gather_values(exchange_, rule_.squares()), 0.0, std::plus());
  }

  void update(std::span<const training::Update> /*updates*/,
              std::span<const kernels::UpdateSettings> /*settings*/) override {
    if (!outcome_.skipped) rule_.update(outcome_.clip_factor);
  }

  // The plan stays empty, so the rest have nothing to do.
  GradientStore& gradients() override { return *this; }
  void grow(std::size_t /*bytes*/) override {}
  [[nodiscard]] training::ShardServer::Reader reader(int /*parameter*/) const override {
    return {};
  }
  void publish(std::span<const int> /*buckets*/) override {}

 private:
  using GradientStore::grow;
  void reduce(int /*bucket*/, std::span<const training::LocalGradient> /*gradients*/,
              double /*factor*/, const std::function<void()>& /*on_progress*/) override {}
  void measure() override {}

  training::Exchange& exchange_;
  ForeignRule rule_;
};

}  // namespace shoal::torch_binding
