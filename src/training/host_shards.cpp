#include "training/host_shards.h"

#include <ranges>

#include "kernels/optim/packed_update.h"
#include "training/agreement.h"
#include "training/tasks.h"

namespace shoal::training {
namespace {

void await_node(Exchange& exchange) {
  if (Communicator* node = exchange.node()) node->barrier();
}

}  // namespace

HostShards::HostShards(Exchange& exchange, const Plan& plan, HostOptions options)
    : plan_(plan), exchange_(exchange), options_(std::move(options)) {
  if (options_.wire != WireFormat::exact && exchange_.cluster() != nullptr) {
    wire_.emplace(*exchange_.cluster(), plan_, options_.wire);
  }
}

void HostShards::grow(std::size_t bytes) {
  state_.grow(plan_);
  gradients_.grow();
  if (block_index_.size() == plan_.buckets().size()) return;
  block_index_.resize(plan_.buckets().size(), static_cast<int>(blocks_.size()));
  blocks_.push_back(std::make_shared<WeightBlock>(exchange_, bytes, options_.share_weights));
}

void HostShards::fill(std::span<const Input> values) {
  const int first_bucket = std::exchange(filled_buckets_, std::ssize(plan_.buckets()));
  if (first_bucket == filled_buckets_) return;
  const WeightBlock& block = *blocks_.back();
  const auto first = static_cast<int>(plan_.parameters().size() - values.size());
  for (int i = 0; i < std::ssize(values) && plan_.rank() == 0; ++i) {
    const ParameterShape& shape = plan_.parameters()[first + i].shape;
    if (shape.is_local) continue;
    const Range place = bytes_of(first + i, {0, shape.count});
    std::copy_n(values[i].data, place.count(), block.settled() + place.first);
  }
  // The ranks of a node that share the block all write the same bytes to it.
  if (!block.is_shared() || exchange_.uses_network()) {
    exchange_.broadcast({block.settled(), block.bytes(), DataType::uint8});
  }
  if (block.is_shared()) await_node(exchange_);
  restart_wire(first_bucket);
}

ShardServer::Reader HostShards::reader(int parameter) const {
  return [entry = state_.of(parameter), is_packed = options_.pack_moments](Slot slot, Output to) {
    if (is_packed && can_pack(slot)) return unpack_moment(slot, entry.packed(slot), to);
    std::copy_n(entry.array(slot).data, to.bytes(), to.data);
  };
}

void HostShards::restart_wire(int first_bucket) {
  for (int i = first_bucket; wire_ && i < std::ssize(plan_.buckets()); ++i) {
    wire_->restart(i, settled_bucket(i));
  }
}

Output HostShards::settled_bucket(int bucket) const {
  const Bucket& planned = plan_.buckets()[bucket];
  return {blocks_[block_index_[bucket]]->settled() + planned.byte_offset, planned.count,
          planned.type};
}

Output HostShards::visible_bucket(int bucket) const {
  const Bucket& planned = plan_.buckets()[bucket];
  return {blocks_[block_index_[bucket]]->visible() + planned.byte_offset, planned.count,
          planned.type};
}

WeightBlock& HostShards::block_of(int parameter) const {
  return *blocks_[block_index_[plan_.parameters()[parameter].bucket]];
}

// Where some of a parameter's elements are in its block.
Range HostShards::bytes_of(int parameter, Range elements) const {
  const Placement& placement = plan_.parameters()[parameter];
  const std::size_t width = size_of(placement.shape.type);
  const std::size_t start =
      plan_.buckets()[placement.bucket].byte_offset + placement.in_bucket.first * width;
  return {start + elements.first * width, start + elements.last * width};
}

Output HostShards::visible_weights(int parameter) const {
  const ParameterShape& shape = plan_.parameters()[parameter].shape;
  return {block_of(parameter).visible() + bytes_of(parameter, {}).first, shape.count, shape.type};
}

std::shared_ptr<void> HostShards::weights_owner(int parameter) const {
  return blocks_[block_index_[plan_.parameters()[parameter].bucket]];
}

Output HostShards::settled_piece(int parameter) const {
  const Placement& placement = plan_.parameters()[parameter];
  return {block_of(parameter).settled() + bytes_of(parameter, placement.piece).first,
          placement.piece.count(), placement.shape.type};
}

bool HostShards::weights_are_shared() const {
  return !blocks_.empty() && blocks_.front()->is_shared();
}

WeightChanges HostShards::find_changes() {
  WeightChanges found;
  for (const auto& block : blocks_) {
    found.has_edits |= block->find_edits();
    found.has_forked |= block->is_seen_by_a_child();
  }
  return found;
}

// No rank is using the weights now.
void HostShards::adopt_changes(Exchange& exchange, WeightChanges anywhere, bool overwriting) {
  for (const auto& block : blocks_) {
    if (anywhere.has_forked) block->move_to_new_file(exchange);
  }
  if (anywhere.has_edits && !overwriting) adopt_edits(exchange);
  for (const auto& block : blocks_) block->drop_edits();
}

void HostShards::adopt_edits(Exchange& exchange) {
  const auto& parameters = plan_.parameters();
  std::vector<std::int64_t> hashes(parameters.size());
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].shape.is_local) continue;
    hashes[i] = static_cast<std::int64_t>(
        block_of(i).hash_edits(bytes_of(i, {0, parameters[i].shape.count})));
  }
  require_same_weights(exchange, hashes);
  Communicator* node = exchange.node();
  for (int i = 0; i < std::ssize(parameters); ++i) {
    if (parameters[i].shape.is_local) continue;
    // The ranks that share a block share the work.
    const std::size_t count = parameters[i].shape.count;
    const std::size_t sharers = block_of(i).is_shared() ? node->size() : 1;
    const std::size_t turn = block_of(i).is_shared() ? node->rank() : 0;
    block_of(i).settle_edits(bytes_of(i, {count * turn / sharers, count * (turn + 1) / sharers}));
  }
  await_node(exchange);
  for (int i = 0; wire_ && i < std::ssize(plan_.buckets()); ++i) {
    wire_->adopt_edits(i, settled_bucket(i));
  }
}

void HostShards::measure(std::span<const LocalParameter> locals) {
  const Tasks tasks(locals.size(), [&](std::size_t i) { return locals[i].gradient.count; });
  std::vector<double> parts(tasks.parts());
  tasks.run(options_.parallel_for, [&](std::size_t part, std::size_t i, Range range) {
    const Input values = locals[i].gradient.slice(range.first, range.count());
    parts[part] = kernels::measure(values).squares * locals[i].norm_weight;
  });
  const auto sum_of = [](const auto& terms) {
    return std::ranges::fold_left(terms, 0.0, std::plus());
  };
  squares_ = locals.empty() ? 0 : sum_of(gather_values(exchange_, sum_of(parts)));
  for (int i = 0; i < std::ssize(plan_.parameters()); ++i) {
    squares_ += gradients_.magnitude(i).squares;
  }
}

HostShards::Job HostShards::job_for(const Update& update, const kernels::UpdateSettings& settings,
                                    Output weights, Input gradient, double factor) const {
  const auto slot = [&](Slot which) { return state_.of(update.parameter).array(which).data; };
  return {&settings,
          {weights, gradient, factor, slot(Slot::master), slot(Slot::first_moment),
           slot(Slot::second_moment), slot(Slot::largest_second_moment), update.step},
          update.parameter};
}

void HostShards::run(std::span<const Job> jobs) const {
  const Tasks tasks(jobs.size(), [&](std::size_t i) { return jobs[i].args.weights.count; });
  tasks.run(options_.parallel_for, [&](std::size_t, std::size_t i, Range range) {
    const auto& [settings, args, parameter] = jobs[i];
    if (!options_.pack_moments || settings->rule != kernels::Rule::adam) {
      return kernels::update(*settings, args.slice(range.first, range.count()));
    }
    const kernels::PackedMoments moments{state_.of(parameter).packed(Slot::first_moment),
                                         state_.of(parameter).packed(Slot::second_moment),
                                         static_cast<std::uint64_t>(parameter),
                                         plan_.parameters()[parameter].piece.first};
    kernels::update_packed(*settings, args, moments, range.first, range.last);
  });
}

void HostShards::update(std::span<const Update> updates,
                        std::span<const kernels::UpdateSettings> settings) {
  if (outcome_.skipped) return;
  const bool overlaps = wire_ || is_offloaded();
  std::map<int, std::vector<Job>> by_bucket;
  for (const Update& update : updates) {
    const int i = update.parameter;
    const int bucket = plan_.parameters()[i].bucket;
    const auto [gradient, factor] =
        update.local ? HostGradients::Piece{update.local->gradient, 1} : gradients_.piece(i);
    const Output weights = update.local                     ? update.local->weights
                           : wire_ && wire_->rounds(bucket) ? wire_->exact_piece(i)
                                                            : settled_piece(i);
    by_bucket[overlaps ? bucket : 0].push_back(
        job_for(update, settings[update.group], weights, gradient, factor * outcome_.clip_factor));
  }
  if (!overlaps) return run(by_bucket[0]);

  // A bucket crosses the network, or goes to a device, while this thread updates the next ones.
  std::vector<std::packaged_task<void()>> tasks;
  for (auto& [bucket, jobs] : by_bucket) {
    updated_[bucket] =
        tasks.emplace_back([this, jobs = std::move(jobs)] { run(jobs); }).get_future();
  }
  updater_ = std::jthread([tasks = std::move(tasks)] mutable {
    for (auto& task : tasks) task();
  });
}

void HostShards::publish(std::span<const int> buckets) {
  const std::jthread updater = std::move(updater_);
  auto updated = std::exchange(updated_, {});
  for (const int bucket : outcome_.skipped ? buckets.first(0) : buckets) {
    if (auto done = updated.extract(bucket)) done.mapped().get();
    const bool is_shared = blocks_[block_index_[bucket]]->is_shared();
    wire_ && wire_->rounds(bucket) ? wire_->publish(bucket, settled_bucket(bucket), is_shared)
                                   : publish_exactly(exchange_, bucket);
    if (!is_offloaded()) continue;
    await_node(exchange_);
    options_.send_to_device(bucket);
  }
  for (auto& [of_locals, done] : updated) done.get();
  await_node(exchange_);
}

void HostShards::publish_exactly(Exchange& exchange, int bucket) {
  const Output weights = settled_bucket(bucket);
  const Output parts(weights.data, weights.bytes(), DataType::uint8);
  const bool is_shared = blocks_[block_index_[bucket]]->is_shared();
  is_shared ? exchange.all_gather_shared(parts) : exchange.all_gather(parts);
}

// A narrow wire starts afresh from the exact weights, so a checkpoint needs none of its state.
void HostShards::settle(Exchange& exchange, std::span<const Update> trained) {
  for (int i = 0; wire_ && i < std::ssize(plan_.buckets()); ++i) {
    wire_->settle(i, settled_bucket(i));
  }
  const kernels::UpdateSettings only_masters;
  std::vector<Job> jobs;
  for (const Update& update : trained) {
    const Output weights = update.local ? update.local->weights : settled_piece(update.parameter);
    jobs.push_back(job_for(update, only_masters, weights, {}, 1));
  }
  run(jobs);
  wire_ ? publish_all(exchange) : await_node(exchange);
}

void HostShards::publish_all(Exchange& exchange) {
  const auto buckets = std::views::iota(0, filled_buckets_);
  for (const int bucket : buckets) publish_exactly(exchange, bucket);
  await_node(exchange);
  if (is_offloaded()) std::ranges::for_each(buckets, options_.send_to_device);
  restart_wire();
}

}  // namespace shoal::training
