#pragma once

#include "training/step.h"
#include "training/step_guard.h"

namespace shoal::training {

// What a device is to do for one step.
struct StepOrders {
  std::vector<std::pair<int, std::int64_t>> updates;  // Parameters, with their counts of steps.
  std::vector<int> buckets;                           // To be gathered afterwards.
  double scale_if_finite;
  double scale_if_skipped;
};

// The host's side of sharded training in which a device does the arithmetic, and its vendor's
// library the collectives.
//
// That library checks nothing: ranks that make different calls hang, or add one bucket to another.
// So the hosts agree on every call first, through an exchange of their own, which no device waits
// for. The reducer settles the order of buckets and which are left out, and begin() the rest.
//
// Whether a gradient is finite is all that the host cannot know in time. So it works out both
// outcomes of a step, the device picks one, and the host is told which before the next step.
class DeviceSteps {
 public:
  DeviceSteps(std::unique_ptr<Exchange> exchange, Plan& plan, GradientStore& gradients,
              bool packs_moments, std::function<void()> check_interrupt);

  // These three are collective.
  void add(std::span<const ParameterShape> shapes);
  StepOrders begin(const StepRequest& request);
  void begin_checkpoint(const StepRequest& request);

  // The outcome of the last begin(), which must be given before the next.
  void conclude(bool is_finite);

  Reducer& reducer() { return reducer_; }

  // As the Optimizer's, up to the last step that was concluded.
  std::vector<std::int64_t> steps;
  StepGuard guard;

 private:
  // Reducing only queues calls. When backward returns all are queued, so they come before the
  // program's own collectives on every rank, unless it has given up on a stalled peer.
  static constexpr Pacing pacing{256 * mib, true};

  std::unique_ptr<Exchange> exchange_;
  Plan& plan_;
  GradientStore& gradients_;
  bool packs_moments_;
  std::vector<std::pair<int, std::int64_t>> ordered_;
  Reducer reducer_;
};

}  // namespace shoal::training
