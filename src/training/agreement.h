// What the ranks must agree on before a step, and the errors for when they do not.

#pragma once

#include <optional>

#include "kernels/optim/update.h"
#include "training/reducer.h"

namespace shoal::training {

std::uint64_t hash_of(std::span<const kernels::UpdateSettings> settings,
                      std::optional<double> max_norm);

// A rank whose `settings` are not rank 0's.
std::optional<int> find_odd_settings(std::span<const Intent> intents);
void require_same_settings(std::span<const Intent> intents);
void require_nothing_rebound(std::span<const Intent> intents);

// Throws unless all ranks are adding the same parameters, numbered from `first`. Collective.
void agree_on_shapes(Exchange& exchange, Reducer& reducer, int first,
                     std::span<const ParameterShape> shapes);

// Throws unless all ranks have the same digest of each parameter's weights. Collective.
void require_same_weights(Exchange& exchange, std::span<const std::int64_t> digests,
                          bool may_be_a_neighbour = false);
[[noreturn]] void refuse_unequal_edits(int parameter, int rank, bool may_be_a_neighbour);

}  // namespace shoal::training
