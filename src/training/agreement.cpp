#include "training/agreement.h"

#include <bit>

#include "base/fail.h"
#include "training/errors.h"

namespace shoal::training {
namespace {

// The first index at which the ranks' values differ, with a rank that differs from rank 0 there.
std::optional<std::pair<int, int>> find_difference(Exchange& exchange,
                                                   std::span<const std::int64_t> values) {
  std::vector<std::int64_t> first(values.begin(), values.end());
  exchange.broadcast(first);
  const auto index = std::ranges::mismatch(first, values).in1 - first.begin();
  const auto indices = gather_values(exchange, index);
  const auto least = std::ranges::min_element(indices);
  if (*least == std::ssize(values)) return std::nullopt;
  return std::pair(static_cast<int>(*least), static_cast<int>(least - indices.begin()));
}

}  // namespace

std::uint64_t hash_of(std::span<const kernels::UpdateSettings> settings,
                      std::optional<double> max_norm) {
  std::uint64_t hash = 0;
  const auto add = [&](double value) {
    hash = scramble(hash + std::bit_cast<std::uint64_t>(value));
  };
  add(max_norm.value_or(-1));
  for (const kernels::UpdateSettings& s : settings) {
    for (const double value :
         {s.learning_rate, s.weight_decay, s.beta1, s.beta2, s.epsilon, s.dampening}) {
      add(value);
    }
    for (const bool flag : {s.decoupled_decay, s.amsgrad, s.nesterov, s.maximize})
      add(flag ? 1 : 0);
  }
  return hash;
}

std::optional<int> find_odd_settings(std::span<const Intent> intents) {
  const auto odd = std::ranges::find_if(
      intents, [&](const Intent& other) { return other.settings != intents[0].settings; });
  if (odd == intents.end()) return std::nullopt;
  return static_cast<int>(odd - intents.begin());
}

void require_same_settings(std::span<const Intent> intents) {
  if (const auto odd = find_odd_settings(intents)) {
    fail(ErrorKind::mismatch,
         "the learning rate or another setting of the optimizer differs between rank 0 and rank "
         "{}. Each rank updates a part of the weights for all, so they must be the same; give a "
         "scheduler such as ReduceLROnPlateau the same value on every rank.",
         *odd);
  }
}

void require_nothing_rebound(std::span<const Intent> intents) {
  for (std::size_t rank = 0; rank < intents.size(); ++rank) {
    if (intents[rank].rebound_parameter < 0) continue;
    throw ParameterError(
        intents[rank].rebound_parameter,
        std::format("on rank {}, {{}} has been given new memory (by assigning to .data, by "
                    "model.to(), or by another optimizer), where this optimizer's updates would "
                    "not reach it. Change it in place, as with copy_(), or make the optimizer "
                    "afterwards.",
                    rank));
  }
}

void agree_on_shapes(Exchange& exchange, Reducer& reducer, int first,
                     std::span<const ParameterShape> shapes) {
  Intent intent{Intent::Kind::add_parameters};
  intent.settings = shapes.size();
  const std::vector<Intent> intents = reducer.meet(intent);
  for (std::size_t rank = 1; rank < intents.size(); ++rank) {
    if (intents[rank].settings == intents[0].settings) continue;
    fail(ErrorKind::mismatch, "the optimizer was given {} parameters on rank 0, but {} on rank {}",
         intents[0].settings, intents[rank].settings, rank);
  }
  std::vector<std::int64_t> codes;
  for (const ParameterShape& shape : shapes) {
    const std::uint64_t code = shape.form + shape.count * 256 + static_cast<int>(shape.type);
    codes.push_back(shape.is_local ? -1 : static_cast<std::int64_t>(code));
  }
  if (const auto difference = find_difference(exchange, codes)) {
    throw ParameterError(first + difference->first,
                         std::format("{{}} has another shape, dtype, layout or parameter group on "
                                     "rank {} than on rank 0. All must build the same model.",
                                     difference->second));
  }
}

void require_same_weights(Exchange& exchange, std::span<const std::int64_t> digests,
                          bool may_be_a_neighbour) {
  if (const auto difference = find_difference(exchange, digests)) {
    refuse_unequal_edits(difference->first, difference->second, may_be_a_neighbour);
  }
}

void refuse_unequal_edits(int parameter, int rank, bool may_be_a_neighbour) {
  throw ParameterError(
      parameter,
      std::format("{{}}{} was changed in place, and differently on rank 0 and rank {}. The ranks "
                  "train one copy of the weights, so an edit must be the same on all of them; "
                  "Embedding(max_norm=) and random re-initialisation are not. Broadcast the "
                  "parameter after such an edit.",
                  may_be_a_neighbour ? " or a small one after it" : "", rank));
}

}  // namespace shoal::training
