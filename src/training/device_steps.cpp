#include "training/device_steps.h"

#include <set>
#include <utility>

namespace shoal::training {

DeviceSteps::DeviceSteps(std::unique_ptr<Exchange> exchange, Plan& plan, GradientStore& gradients,
                         bool packs_moments, std::function<void()> check_interrupt)
    : exchange_(std::move(exchange)),
      plan_(plan),
      gradients_(gradients),
      packs_moments_(packs_moments),
      reducer_(*exchange_, plan, gradients, pacing, std::move(check_interrupt)) {}

void DeviceSteps::add(std::span<const ParameterShape> shapes) {
  agree_on_shapes(*exchange_, reducer_, static_cast<int>(steps.size()), shapes);
  plan_.add(shapes);
  gradients_.grow();
  steps.resize(plan_.parameters().size());
}

StepOrders DeviceSteps::begin(const StepRequest& request) {
  const std::vector<Intent> intents = reducer_.meet(intent_to_step(request, packs_moments_));
  require_nothing_rebound(intents);
  require_same_settings(intents);

  ordered_.clear();
  const auto order = [&](int parameter) {
    const kernels::UpdateSettings& settings = request.settings[request.settings_index[parameter]];
    ordered_.emplace_back(parameter, next_step(steps[parameter], settings));
  };
  std::set<int> buckets;
  for (int i = 0; i < std::ssize(steps); ++i) {
    if (!gradients_.exists(i)) continue;
    order(i);
    buckets.insert(plan_.parameters()[i].bucket);
  }
  for (const LocalParameter& local : request.locals) {
    if (local.has_gradient) order(local.parameter);
  }
  const auto scale_after = [&](bool is_finite) {
    StepGuard next = guard;
    next.record(is_finite);
    return next.loss_scale;
  };
  return {ordered_, {buckets.begin(), buckets.end()}, scale_after(true), scale_after(false)};
}

void DeviceSteps::conclude(bool is_finite) {
  for (const auto& [parameter, count] : std::exchange(ordered_, {})) {
    if (is_finite) steps[parameter] = count;
  }
  guard.record(is_finite);
}

void DeviceSteps::begin_checkpoint(const StepRequest& request) {
  require_nothing_rebound(reducer_.meet({Intent::Kind::checkpoint, request.rebound_parameter}));
}

}  // namespace shoal::training
