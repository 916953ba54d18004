#include "training/optimizer.h"

#include <ranges>
#include <set>

#include "base/fail.h"
#include "collectives/api.h"
#include "training/agreement.h"

namespace shoal::training {
namespace {

Progress after_update(Progress before, const kernels::UpdateSettings& settings) {
  const bool needs_moments = settings.rule != kernels::Rule::sgd || settings.beta1 != 0;
  if (needs_moments && !before.has_moments) return {1, true};
  return {before.steps + 1, before.has_moments};
}

WeightChanges changes_in(std::span<const Intent> intents) {
  return {std::ranges::any_of(intents, &Intent::has_weight_edits),
          std::ranges::any_of(intents, &Intent::has_forked)};
}

}  // namespace

Optimizer::Optimizer(Groups groups, const MakeShards& make_shards,
                     std::function<void()> check_interrupt)
    : groups_(std::move(groups)),
      plan_(groups_.data->rank(), groups_.data->size()),
      shards_(make_shards(*groups_.data, plan_)),
      server_(std::make_shared<ShardServer>(plan_.rank(), groups_.control)),
      reducer_(groups_, plan_, shards_->gradients(), shards_->pacing(),
               std::move(check_interrupt)) {}

void Optimizer::add(std::span<const ParameterShape> shapes) {
  const auto first = static_cast<int>(progress.size());
  agree_on_shapes(*groups_.data, reducer_, first, shapes);
  shards_->grow(plan_.add(shapes));
  progress.resize(plan_.parameters().size());
  for (int i = first; i < std::ssize(progress); ++i) server_->offer(shards_->reader(i));
}

Intent Optimizer::intent_to(Intent::Kind kind, const StepRequest& request) {
  commit();
  require_no_divergence();
  const WeightChanges mine = shards_->find_changes();
  return {
      .kind = kind,
      .rebound_parameter = request.rebound_parameter,
      .settings = hash_of(request.settings, request.max_norm) + (shards_->packs_moments() ? 1 : 0),
      .has_weight_edits = mine.has_edits,
      .has_forked = mine.has_forked};
}

std::vector<int> Optimizer::step(const StepRequest& request) {
  const std::vector<Intent> intents = reducer_.meet(intent_to(Intent::Kind::step, request));
  require_nothing_rebound(intents);
  require_same_settings(intents);
  // A rank may have been interrupted just as the last one came. It then misses this round, and no
  // rank writes. Past it, all finish the step, so a checkpoint never has a part of one.
  const UninterruptibleSection section;
  gather_values(groups_.meeting_place(), std::uint8_t());
  shards_->adopt_changes(*groups_.data, changes_in(intents), false);

  std::vector<Update> updates;
  std::vector<std::pair<int, Progress>> reached;
  std::set<int> buckets;
  const auto include = [&](int parameter, const LocalParameter* local) {
    const int group = request.groups[parameter];
    reached.emplace_back(parameter, after_update(progress[parameter], request.settings[group]));
    updates.push_back({parameter, group, reached.back().second.steps, local});
  };
  for (int i = 0; i < std::ssize(progress); ++i) {
    if (!shards_->gradients().exists(i)) continue;
    include(i, nullptr);
    buckets.insert(plan_.parameters()[i].bucket);
  }
  for (const LocalParameter& local : request.locals) {
    if (local.has_gradient) include(local.parameter, &local);
  }

  shards_->measure(request.locals);
  shards_->clip(request.max_norm);
  shards_->update(updates, request.settings);
  shards_->publish(std::vector(std::from_range, buckets));
  uncommitted_ = std::move(reached);
  if (!shards_->is_late()) commit();
  if (!shards_->is_late() && outcome_->skipped) return {};
  return updates | std::views::transform(&Update::parameter) | std::ranges::to<std::vector>();
}

void Optimizer::commit() {
  if (!uncommitted_) return;
  outcome_ = shards_->outcome();
  const auto reached = *std::exchange(uncommitted_, std::nullopt);
  for (const auto& [parameter, after] : reached) {
    if (!outcome_->skipped) progress[parameter] = after;
  }
  guard.record(!outcome_->skipped);
  divergence_ = outcome_->divergence;
}

std::optional<Outcome> Optimizer::take_outcome() {
  commit();
  return std::exchange(outcome_, std::nullopt);
}

void Optimizer::require_no_divergence() {
  const auto found = std::exchange(divergence_, std::nullopt);
  if (!found) return;
  if (found->bucket) {
    const std::vector<int>& members = plan_.buckets().at(*found->bucket).members;
    refuse_unequal_edits(members.front(), found->rank, members.size() > 1);
  }
  fail(ErrorKind::mismatch,
       "before the last step, rank 0 and rank {} multiplied their gradients by different tensors. "
       "The ranks hold parts of one gradient, so all must scale it alike.",
       found->rank);
}

void Optimizer::begin_checkpoint(const StepRequest& request, bool overwriting) {
  Exchange& exchange = groups_.control ? *groups_.control : *groups_.data;
  const Intent mine = intent_to(Intent::Kind::checkpoint, request);
  const std::vector<Intent> intents =
      groups_.control ? gather_values(exchange, mine) : reducer_.meet(mine);
  require_nothing_rebound(intents);
  shards_->adopt_changes(exchange, changes_in(intents), overwriting);
  reducer_.forget_rounding();
  if (overwriting) return;

  std::vector<Update> trained;
  for (int i = 0; i < std::ssize(progress); ++i) {
    if (progress[i].steps != 0 && !plan_.parameters()[i].shape.is_local) {
      trained.push_back({i, 0, progress[i].steps, nullptr});
    }
  }
  for (const LocalParameter& local : request.locals) {
    const std::int64_t steps = progress[local.parameter].steps;
    if (steps != 0) trained.push_back({local.parameter, 0, steps, &local});
  }
  shards_->settle(exchange, trained);
}

void Optimizer::end_checkpoint() {
  shards_->publish_all(groups_.control ? *groups_.control : *groups_.data);
}

void Optimizer::agree_on_state(std::uint64_t digest) {
  commit();
  const auto odd =
      find_odd_settings(reducer_.meet({.kind = Intent::Kind::edit_state, .settings = digest}));
  if (!odd) return;
  fail(
      ErrorKind::mismatch,
      "the optimizer's state was edited differently on rank 0 and rank {}. The ranks hold parts of "
      "one state, so all must edit it alike.",
      *odd);
}

}  // namespace shoal::training
