// What a step is given and gives, and what the ranks must agree on, wherever the arithmetic runs.

#pragma once

#include <optional>

#include "kernels/optim/update.h"
#include "training/reducer.h"

namespace shoal::training {

// A parameter that this rank updates whole, as it stands at a step.
struct LocalParameter {
  int parameter;
  Output weights;
  bool has_gradient;
  Input gradient;
  double norm_weight;  // 1 over the number of ranks that hold the same elements.
};

struct StepRequest {
  std::span<const kernels::UpdateSettings> settings;
  std::span<const int> settings_index;  // For each parameter.
  std::span<const LocalParameter> locals;
  std::optional<double> max_norm;
  int rebound_parameter = -1;  // One that the model no longer keeps in the optimizer's memory.
};

struct StepResult {
  double norm;  // Before clipping.
  double clip_factor;
  bool skipped;
};

// A parameter's count of updates after one more. SGD counts downwards until it starts a momentum
// buffer.
std::int64_t next_step(std::int64_t count, const kernels::UpdateSettings& settings);

Intent intent_to_step(const StepRequest& request, bool packs_moments);

// A rank whose settings are not rank 0's.
std::optional<int> find_odd_settings(std::span<const Intent> intents);
void require_same_settings(std::span<const Intent> intents);
void require_nothing_rebound(std::span<const Intent> intents);

// The first index at which the ranks' values differ, with a rank that differs from rank 0 there.
// Collective.
std::optional<std::pair<int, int>> find_difference(Exchange& exchange,
                                                   std::span<const std::int64_t> values);

// Throws unless all ranks are adding the same parameters, numbered from `first`. Collective.
void agree_on_shapes(Exchange& exchange, Reducer& reducer, int first,
                     std::span<const ParameterShape> shapes);

[[noreturn]] void refuse_unequal_edits(int parameter, int rank, bool may_be_a_neighbour);

}  // namespace shoal::training
