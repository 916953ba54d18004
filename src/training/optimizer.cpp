#include "training/optimizer.h"

#include <cmath>
#include <cstring>
#include <future>
#include <thread>

#include "base/numbers.h"
#include "kernels/optim/packed_update.h"

namespace shoal::training {
namespace {

// Threads share out runs of this many elements. The cut does not depend on the number of threads,
// so neither does the norm.
constexpr std::size_t task_elements = 32 * kib;

// Cuts arrays into tasks of about equal size. A task is a list of ranges of arrays.
class Tasks {
 public:
  template <class CountOf>
  Tasks(std::size_t arrays, const CountOf& count_of) {
    std::size_t room = 0;
    for (std::size_t array = 0; array < arrays; ++array) {
      const std::size_t count = count_of(array);
      for (std::size_t first = 0; first < count; first += task_elements) {
        const Range range{first, std::min(first + task_elements, count)};
        if (range.count() > room) {
          starts_.push_back(parts_.size());
          room = task_elements;
        }
        room -= range.count();
        parts_.emplace_back(array, range);
      }
    }
    starts_.push_back(parts_.size());
  }

  [[nodiscard]] std::size_t parts() const { return parts_.size(); }

  // Calls `visit(part, array, range)` for every part.
  template <class Visit>
  void run(const ParallelFor& parallel_for, const Visit& visit) const {
    parallel_for(starts_.size() - 1, [&](std::size_t first, std::size_t last) {
      for (std::size_t part = starts_[first]; part < starts_[last]; ++part) {
        visit(part, parts_[part].first, parts_[part].second);
      }
    });
  }

 private:
  std::vector<std::pair<std::size_t, Range>> parts_;
  std::vector<std::size_t> starts_;
};

}  // namespace

Optimizer::Optimizer(std::unique_ptr<Exchange> exchange, OptimizerOptions options)
    : exchange_(std::move(exchange)),
      options_(std::move(options)),
      plan_(exchange_->rank(), exchange_->size()) {
  if (options_.wire != WireFormat::exact && exchange_->cluster() != nullptr) {
    wire_.emplace(*exchange_->cluster(), plan_, options_.wire);
  }
}

void Optimizer::add(std::span<const ParameterShape> shapes, std::span<const Input> values) {
  const auto first = static_cast<int>(plan_.parameters().size());
  agree_on_shapes(*exchange_, reducer_, first, shapes);
  const std::size_t bytes = plan_.add(shapes);
  state_.grow(plan_);
  gradients_.grow();
  steps.resize(plan_.parameters().size());
  if (block_index_.size() == plan_.buckets().size()) return;

  const auto first_bucket = static_cast<int>(block_index_.size());
  block_index_.resize(plan_.buckets().size(), static_cast<int>(blocks_.size()));
  WeightBlock& block = *blocks_.emplace_back(
      std::make_shared<WeightBlock>(*exchange_, bytes, options_.share_weights));
  for (std::size_t i = 0; i < shapes.size() && exchange_->rank() == 0; ++i) {
    if (shapes[i].is_local) continue;
    const Range place = bytes_of(first + static_cast<int>(i), {0, shapes[i].count});
    std::copy_n(values[i].data, place.count(), block.settled() + place.first);
  }
  // The ranks of a node that share the block all write the same bytes to it.
  if (!block.is_shared() || exchange_->uses_network()) {
    exchange_->broadcast({block.settled(), bytes, DataType::uint8});
  }
  if (block.is_shared()) exchange_->node()->barrier();
  restart_wire(first_bucket);
}

void Optimizer::restart_wire(int first_bucket) {
  for (int i = first_bucket; wire_ && i < std::ssize(plan_.buckets()); ++i) {
    wire_->restart(i, settled_bucket(i));
  }
}

Output Optimizer::settled_bucket(int bucket) const {
  const Bucket& planned = plan_.buckets()[bucket];
  return {blocks_[block_index_[bucket]]->settled() + planned.byte_offset, planned.count,
          planned.type};
}

Output Optimizer::visible_bucket(int bucket) const {
  const Bucket& planned = plan_.buckets()[bucket];
  return {blocks_[block_index_[bucket]]->visible() + planned.byte_offset, planned.count,
          planned.type};
}

WeightBlock& Optimizer::block_of(int parameter) const {
  return *blocks_[block_index_[plan_.parameters()[parameter].bucket]];
}

// Where some of a parameter's elements are in its block.
Range Optimizer::bytes_of(int parameter, Range elements) const {
  const Placement& placement = plan_.parameters()[parameter];
  const std::size_t width = size_of(placement.shape.type);
  const std::size_t start =
      plan_.buckets()[placement.bucket].byte_offset + placement.in_bucket.first * width;
  return {start + elements.first * width, start + elements.last * width};
}

Output Optimizer::visible_weights(int parameter) const {
  const ParameterShape& shape = plan_.parameters()[parameter].shape;
  return {block_of(parameter).visible() + bytes_of(parameter, {}).first, shape.count, shape.type};
}

std::shared_ptr<void> Optimizer::weights_owner(int parameter) const {
  return blocks_[block_index_[plan_.parameters()[parameter].bucket]];
}

Output Optimizer::settled_piece(int parameter) const {
  const Placement& placement = plan_.parameters()[parameter];
  return {block_of(parameter).settled() + bytes_of(parameter, placement.piece).first,
          placement.piece.count(), placement.shape.type};
}

bool Optimizer::weights_are_shared() const {
  return !blocks_.empty() && blocks_.front()->is_shared();
}

// Once this returns, no rank is using the weights, and each rank's piece has the program's edits.
std::vector<Intent> Optimizer::meet(Intent intent, bool overwriting) {
  for (const auto& block : blocks_) intent.has_weight_edits |= block->find_edits() ? 1 : 0;
  std::vector<Intent> intents = reducer_.meet(intent);
  require_nothing_rebound(intents);
  if (!overwriting && std::ranges::count(intents, 1, &Intent::has_weight_edits) != 0) adopt_edits();
  for (const auto& block : blocks_) block->drop_edits();
  return intents;
}

void Optimizer::adopt_edits() {
  const auto& parameters = plan_.parameters();
  std::vector<std::int64_t> hashes(parameters.size());
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].shape.is_local) continue;
    hashes[i] = static_cast<std::int64_t>(
        block_of(i).hash_edits(bytes_of(i, {0, parameters[i].shape.count})));
  }
  if (const auto difference = find_difference(*exchange_, hashes)) {
    refuse_unequal_edits(difference->first, difference->second, false);
  }
  Communicator* node = exchange_->node();
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].shape.is_local) continue;
    // The ranks that share a block share the work.
    const std::size_t count = parameters[i].shape.count;
    const std::size_t sharers = block_of(i).is_shared() ? node->size() : 1;
    const std::size_t turn = block_of(i).is_shared() ? node->rank() : 0;
    block_of(i).settle_edits(bytes_of(i, {count * turn / sharers, count * (turn + 1) / sharers}));
  }
  await_node();
  for (int i = 0; wire_ && i < std::ssize(plan_.buckets()); ++i) {
    wire_->adopt_edits(i, settled_bucket(i));
  }
}

double Optimizer::local_squares(std::span<const LocalParameter> locals) const {
  const Tasks tasks(locals.size(), [&](std::size_t i) { return locals[i].gradient.count; });
  std::vector<double> squares(tasks.parts());
  tasks.run(options_.parallel_for, [&](std::size_t part, std::size_t i, Range range) {
    const Input values = locals[i].gradient.slice(range.first, range.count());
    squares[part] = kernels::measure(values).squares * locals[i].norm_weight;
  });
  double total = 0;
  for (const double part : squares) total += part;
  return total;
}

Optimizer::Update Optimizer::prepare(int parameter, const kernels::UpdateSettings& settings,
                                     Output weights, Input gradient, double factor) const {
  const auto slot = [&](Slot which) { return state_.array(parameter, which).data; };
  return {&settings,
          {weights, gradient, factor, slot(Slot::master), slot(Slot::first_moment),
           slot(Slot::second_moment), slot(Slot::largest_second_moment), steps[parameter]},
          parameter};
}

void Optimizer::run(std::span<const Update> updates) const {
  const Tasks tasks(updates.size(), [&](std::size_t i) { return updates[i].args.weights.count; });
  tasks.run(options_.parallel_for, [&](std::size_t, std::size_t i, Range range) {
    const auto& [settings, args, parameter] = updates[i];
    if (!options_.pack_moments || settings->rule != kernels::Rule::adam) {
      return kernels::update(*settings, args.slice(range.first, range.count()));
    }
    const kernels::PackedMoments moments{
        state_.packed(parameter, Slot::first_moment), state_.packed(parameter, Slot::second_moment),
        static_cast<std::uint64_t>(parameter), plan_.parameters()[parameter].piece.first};
    kernels::update_packed(*settings, args, moments, range.first, range.last);
  });
}

StepResult Optimizer::step(const StepRequest& request) {
  Intent intent = intent_to_step(request, options_.pack_moments);
  intent.local_squares = local_squares(request.locals);
  const std::vector<Intent> intents = meet(intent, false);

  const auto parameters = static_cast<int>(plan_.parameters().size());
  double squares = 0;
  for (const Intent& of_rank : intents) squares += of_rank.local_squares;
  for (int i = 0; i < parameters; ++i) squares += gradients_.magnitude(i).squares;
  StepResult result{std::sqrt(squares), 1, !std::isfinite(squares)};
  if (request.max_norm)
    result.clip_factor = std::min(1.0, *request.max_norm / (result.norm + 1e-6));
  const bool updating = !result.skipped && !find_odd_settings(intents);

  std::vector<Update> updates;
  const auto add = [&](int parameter, Output weights, Input gradient, double factor) {
    const kernels::UpdateSettings& settings = request.settings[request.settings_index[parameter]];
    steps[parameter] = next_step(steps[parameter], settings);
    updates.push_back(prepare(parameter, settings, weights, gradient, factor * result.clip_factor));
  };
  for (int i = 0; i < parameters && updating; ++i) {
    if (!gradients_.exists(i)) continue;
    const auto [values, factor] = gradients_.piece(i);
    const bool has_exact_copy = wire_ && wire_->rounds(plan_.parameters()[i].bucket);
    add(i, has_exact_copy ? wire_->exact_piece(i) : settled_piece(i), values, factor);
  }
  for (const LocalParameter& local : request.locals) {
    if (updating && local.has_gradient) add(local.parameter, local.weights, local.gradient, 1);
  }
  if (wire_ || is_offloaded()) {
    run_while_publishing(updates);
  } else {
    run(updates);
    publish([&](int parameter) { return updating && gradients_.exists(parameter); });
  }

  require_same_settings(intents);
  guard.record(!result.skipped);
  return result;
}

// A bucket crosses the network, or goes to a device, while another thread updates the next ones.
void Optimizer::run_while_publishing(std::span<const Update> updates) {
  std::map<int, std::vector<Update>> by_bucket;
  for (const Update& update : updates) {
    by_bucket[plan_.parameters()[update.parameter].bucket].push_back(update);
  }
  std::vector<std::packaged_task<void()>> tasks;
  std::map<int, std::future<void>> updated;
  for (const auto& entry : by_bucket) {
    updated[entry.first] = tasks.emplace_back([this, &entry] { run(entry.second); }).get_future();
  }
  const std::jthread updater([&] {
    for (auto& task : tasks) task();
  });
  for (auto& [bucket, done] : updated) {
    done.get();
    if (bucket < 0) continue;
    const bool is_shared = blocks_[block_index_[bucket]]->is_shared();
    wire_ && wire_->rounds(bucket) ? wire_->publish(bucket, settled_bucket(bucket), is_shared)
                                   : publish_exactly(bucket);
    if (!is_offloaded()) continue;
    await_node();
    options_.send_to_device(bucket);
  }
  await_node();
}

void Optimizer::await_node() {
  if (Communicator* node = exchange_->node()) node->barrier();
}

void Optimizer::publish_exactly(int bucket) {
  const Output weights = settled_bucket(bucket);
  const Output parts(weights.data, weights.bytes(), DataType::uint8);
  const bool is_shared = blocks_[block_index_[bucket]]->is_shared();
  is_shared ? exchange_->all_gather_shared(parts) : exchange_->all_gather(parts);
}

void Optimizer::publish(const std::function<bool(int)>& has_changed) {
  std::vector<int> changed;
  for (int i = 0; i < std::ssize(plan_.buckets()); ++i) {
    if (std::ranges::any_of(plan_.buckets()[i].members, has_changed)) changed.push_back(i);
  }
  for (const int bucket : changed) publish_exactly(bucket);
  await_node();
  if (is_offloaded()) std::ranges::for_each(changed, options_.send_to_device);
}

void Optimizer::begin_checkpoint(const StepRequest& request, bool overwriting) {
  meet({Intent::Kind::checkpoint, request.rebound_parameter}, overwriting);
  const bool settles = wire_ && !overwriting;
  for (int i = 0; settles && i < std::ssize(plan_.buckets()); ++i) {
    wire_->settle(i, settled_bucket(i));
  }
  const kernels::UpdateSettings only_masters;
  std::vector<Update> updates;
  for (int i = 0; i < std::ssize(plan_.parameters()); ++i) {
    if (plan_.parameters()[i].shape.is_local || steps[i] == 0) continue;
    updates.push_back(prepare(i, only_masters, settled_piece(i), {}, 1));
  }
  for (const LocalParameter& local : request.locals) {
    if (steps[local.parameter] == 0) continue;
    updates.push_back(prepare(local.parameter, only_masters, local.weights, {}, 1));
  }
  if (!overwriting) run(updates);
  publish([&](int) { return settles; });
  restart_wire();
}

void Optimizer::end_checkpoint() {
  publish([](int) { return true; });
  restart_wire();
}

}  // namespace shoal::training
