#include "collectives/cluster/hierarchical.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace shoal {
namespace {

// Shorter pieces would cost more in messages and connections than sharing the work saves.
constexpr std::size_t shortest_piece = 4 * kib;

}  // namespace

Hierarchical::Hierarchical(shm::Node& node, Network& network, Rounds& rounds)
    : node_(node),
      network_(network),
      rounds_(rounds),
      local_(node, rounds),
      inputs_(node.rank_map().size()),
      outputs_(node.rank_map().size()) {}

// `lanes` is the most chunks that any rank sends or receives in a phase of one step.
void Hierarchical::begin(const RankMap& rank_map, const Call& call, int lanes) {
  rank_map_ = &rank_map;
  me_ = rank_map.rank();
  local_ranks_ = rank_map.count_on(rank_map.node());
  waves_ = static_cast<int>(divide_up(rank_map.size(), local_ranks_));
  type_ = call.type;
  codec_ = WireCodec(call);
  chunk_ = std::clamp(std::bit_floor(2 * mib / lanes), 8 * kib, 256 * kib) / size_of(type_);
  local_sends_.resize(local_ranks_);
  local_receives_.resize(local_ranks_);
}

void Hierarchical::reserve_slots() {
  slots_ = rank_map_->nodes() + (codec_ ? 2 : 1) * waves_;
  staging_ = network_.staging(Batch::depth * chunk_ * size_of(type_) * slots_);
}

// Calls `visit(wave, owner)` for each rank of another node that this rank is the carrier for.
template <class Visit>
void Hierarchical::for_each_carried(const Visit& visit) const {
  for (int position = local_ranks_ + rank_map_->local_rank(me_); position < rank_map_->size();
       position += local_ranks_) {
    visit(position / local_ranks_, rank_map_->in_queue(rank_map_->node(), position));
  }
}

// This rank packs the parts that it carries, and `results` more elements.
void Hierarchical::feed_back(std::size_t results) {
  for_each_carried([&](int, int owner) { results += inputs_[owner].count; });
  codec_.feed_back(results);
}

void Hierarchical::begin_reduction(const Call& call) {
  const RankMap& real = node_.rank_map();
  if (!TwoStages::can_do(call) && !flat_) {
    std::vector<int> labels(real.size());
    std::iota(labels.begin(), labels.end(), 0);
    flat_.emplace(real.group_name(), real.rank(), labels);
  }
  const RankMap& rank_map = TwoStages::can_do(call) ? real : flat_.value();
  begin(rank_map, call, rank_map.most_waves());
  stages_.emplace(call, rank_map);
  reserve_slots();
  sources_.resize(rank_map.nodes());
  network_.count_round();
}

// Gives every node but `idle_node` the same share, since each has one link whatever its ranks.
// Returns the bytes in the longest piece.
std::size_t Hierarchical::cut(Input input, Output output, int idle_node) {
  const std::size_t line = cache_line / size_of(type_);
  const std::size_t nodes = rank_map_->nodes() - (idle_node < 0 ? 0 : 1);
  const std::size_t share = round_up(divide_up(input.count, nodes), line);
  std::size_t first = 0;
  std::size_t longest = 0;
  for (int node = 0; node < rank_map_->nodes(); ++node) {
    const std::size_t piece = std::max(round_up(divide_up(share, rank_map_->count_on(node)), line),
                                       shortest_piece / size_of(type_));
    const std::size_t end = std::min(first + (node == idle_node ? 0 : share), input.count);
    for (const int owner : rank_map_->members(node)) {
      const std::size_t count = std::min(piece, end - first);
      inputs_[owner] = input.slice(first, count);
      outputs_[owner] = output.count == 0 ? Output(nullptr, 0, type_) : output.slice(first, count);
      first += count;
      longest = std::max(longest, count);
    }
  }
  return longest * size_of(type_);
}

template <class... Phases>
void Hierarchical::run(std::size_t longest, const Phases&... phases) {
  steps_ = divide_up(longest / size_of(type_), chunk_);
  for (Step tick = 0; tick + 1 < steps_ + sizeof...(phases); ++tick) {
    // Before a phase's first step, the number has wrapped round.
    Step step = tick;
    ((step < steps_ ? phases(step) : void(), --step), ...);
  }
  for (int batch = 0; batch < Batch::records_in; ++batch) rounds_.await(batch);
}

template <class Array>
Array Hierarchical::chunk_of(Array piece, Step step) const {
  const std::size_t first = std::min(step * chunk_, piece.count);
  return piece.slice(first, std::min(chunk_, piece.count - first));
}

// Gives each local rank the chunk that it carries in a wave. Returns whether any has one.
template <class Array>
bool Hierarchical::deal(std::span<const Array> pieces, int wave, Step step,
                        std::vector<Array>& hands) const {
  bool any = false;
  for (int rank = 0; rank < local_ranks_; ++rank) {
    const int position = wave * local_ranks_ + rank;
    hands[rank] = position < rank_map_->size()
                      ? chunk_of(pieces[rank_map_->in_queue(rank_map_->node(), position)], step)
                      : Array(nullptr, 0, type_);
    any |= hands[rank].count != 0;
  }
  return any;
}

// A step has a slot for the part from each node, and then one for each wave's. Wave 0 is this
// node's own, whose part is not sent, so its slot can hold a result.
Output Hierarchical::slot(Step step, int index, std::size_t count) const {
  const std::size_t slots = step % Batch::depth * slots_ + index;
  return {staging_.data() + slots * chunk_ * size_of(type_), count, type_};
}

// On a narrow wire, a step also has a slot for each wave's packed result.
Output Hierarchical::result_slot(Step step, int wave, std::size_t count) const {
  return slot(step, rank_map_->nodes() + waves_ + wave, count);
}

// UCX keeps what arrives before its receive. Now and then a sender asks to hear that a chunk was
// wanted, so that it cannot fill a slow receiver's memory.
void Hierarchical::send(int batch, Step step, int peer, Input data) {
  if (data.count == 0) return;
  const bool acknowledged = step % 8 == 7 && step + Batch::depth < steps_;
  network_.send(batch + static_cast<int>(step % Batch::depth), peer,
                batch == Batch::parts_out ? Channel::parts : Channel::results,
                {data.data, data.bytes()}, acknowledged);
}

void Hierarchical::receive(int batch, Step step, int peer, Output room) {
  if (room.count == 0) return;
  network_.receive(batch + static_cast<int>(step % Batch::depth), peer,
                   batch == Batch::parts_in ? Channel::parts : Channel::results,
                   {room.data, room.bytes()});
}

// Before this step has added to the batch, that is a wait for the step that used it last.
void Hierarchical::await(int batch, Step step) const {
  rounds_.await(batch + static_cast<int>(step % Batch::depth));
}

Call Hierarchical::local_call(CallKind kind) const {
  Call call{kind, type_};
  call.sends = local_sends_;
  call.receives = local_receives_;
  return call;
}

void Hierarchical::expect_parts(Step step) {
  const std::size_t count = chunk_of(inputs_[me_], step).count;
  for (int steps = 1; steps < rank_map_->nodes(); ++steps) {
    const int node = rank_map_->node_at(-steps);
    receive(Batch::parts_in, step, rank_map_->carrier(node, me_),
            codec_.room(slot(step, node, count)));
  }
}

// The node's own wave comes last, while the others' parts are on their way.
void Hierarchical::send_parts(Step step) {
  await(Batch::parts_out, step);
  const int local_rank = rank_map_->local_rank(me_);
  for (int turn = 1; turn <= waves_; ++turn) {
    const int wave = turn % waves_;
    if (!deal<Input>(inputs_, wave, step, local_sends_)) continue;
    Input part = local_sends_[local_rank];
    if (stages_->is_needed_within(local_ranks_)) {
      const Output sum =
          slot(step, wave == 0 ? rank_map_->node() : rank_map_->nodes() + wave, part.count);
      std::ranges::fill(local_receives_, sum);
      Call call = local_call(CallKind::reduce_scatter);
      call.reduction = stages_->within;
      local_.reduce_scatter(call);
      part = sum;
    }
    if (wave == 0) {
      own_parts_.at(step % Batch::depth) = part.data;
    } else {
      if (codec_) part = codec_.pack(part, slot(step, rank_map_->nodes() + wave, part.count));
      send(Batch::parts_out, step,
           rank_map_->in_queue(rank_map_->node(), wave * local_ranks_ + local_rank), part);
    }
  }
}

void Hierarchical::combine_parts(Step step, Output result) {
  await(Batch::parts_in, step);
  for (int node = 0; node < rank_map_->nodes(); ++node) sources_[node] = slot(step, node, 0).data;
  const auto own = sources_.begin() + rank_map_->node();
  *own = own_parts_.at(step % Batch::depth);
  if (!codec_) return stages_->finish(sources_, result);
  std::rotate(sources_.begin(), own, own + 1);
  codec_.combine(sources_.front(), std::span(sources_).subspan(1), stages_->divisor, result);
}

// In place, this memory may still be on its way out as a part. But the result comes only once its
// owner has all of that part.
void Hierarchical::expect_results(Step step) {
  for_each_carried([&](int wave, int owner) {
    const Output place = chunk_of(outputs_[owner], step);
    receive(Batch::results_in, step, owner,
            codec_ ? codec_.room(result_slot(step, wave, place.count)) : place);
  });
}

void Hierarchical::await_results(Step step) {
  await(Batch::results_in, step);
  if (!codec_) return;
  for_each_carried([&](int wave, int owner) {
    codec_.unpack(result_slot(step, wave, 0).data, chunk_of(outputs_[owner], step));
  });
}

void Hierarchical::send_results(Step step, Input result, int idle_node) {
  await(Batch::results_out, step);
  for (int steps = 1; steps < rank_map_->nodes(); ++steps) {
    const int node = rank_map_->node_at(-steps);
    if (node != idle_node) send(Batch::results_out, step, rank_map_->carrier(node, me_), result);
  }
}

// Sends this rank's result, and gives its own output what the other nodes will get.
void Hierarchical::share_result(Step step, Input result) {
  const Output place = chunk_of(outputs_[me_], step);
  if (!codec_) {
    send_results(step, result);
    if (place.data != result.data) kernels::copy(place.data, result.data, result.bytes());
    return;
  }
  await(Batch::results_out, step);
  const Input packed = codec_.pack(result, result_slot(step, 0, result.count), place);
  send_results(step, packed);
  codec_.unpack(packed.data, place);
}

void Hierarchical::spread_results(Step step) {
  for (int wave = 0; wave < waves_; ++wave) {
    if (wave == 1) await_results(step);
    if (local_ranks_ == 1 || !deal<Output>(outputs_, wave, step, local_receives_)) continue;
    std::ranges::fill(local_sends_, local_receives_[rank_map_->local_rank(me_)]);
    local_.move(local_call(CallKind::all_gather));
  }
}

void Hierarchical::reduce_scatter(const Call& call, std::size_t longest, bool is_aligned) {
  begin_reduction(call);
  std::ranges::copy(call.sends, inputs_.begin());
  feed_back(0);
  run(
      longest, [&](Step step) { expect_parts(step); }, [&](Step step) { send_parts(step); },
      [&](Step step) {
        if (is_aligned) await(Batch::parts_out, step);
        combine_parts(step, chunk_of(call.receives[me_], step));
      });
}

void Hierarchical::reduce(const Call& call, Input input, Output output) {
  begin_reduction(call);
  network_.count_round();
  const std::size_t longest = cut(input, output, -1);
  const auto expect = [&](Step step) { expect_parts(step); };
  if (call.root < 0) {
    feed_back(inputs_[me_].count);
    return run(
        longest, expect,
        [&](Step step) {
          await(Batch::results_in, step);
          expect_results(step);
          send_parts(step);
        },
        [&](Step step) {
          combine_parts(step, chunk_of(outputs_[me_], step));
          share_result(step, chunk_of(outputs_[me_], step));
        },
        [&](Step step) { spread_results(step); });
  }
  run(
      longest, expect,
      [&](Step step) {
        await(Batch::results_in, step);
        for (int owner = 0; owner < rank_map_->size() && me_ == call.root; ++owner) {
          if (rank_map_->is_local(owner)) continue;
          receive(Batch::results_in, step, owner, chunk_of(outputs_[owner], step));
        }
        send_parts(step);
      },
      [&](Step step) { deliver_to_root(step, call.root); });
}

void Hierarchical::deliver_to_root(Step step, int root) {
  await(Batch::results_out, step);
  const Output result = me_ == root
                            ? chunk_of(outputs_[me_], step)
                            : slot(step, rank_map_->nodes(), chunk_of(inputs_[me_], step).count);
  combine_parts(step, result);
  if (!rank_map_->is_local(root)) return send(Batch::results_out, step, root, result);
  if (local_ranks_ == 1) return;
  deal<Output>(outputs_, 0, step, local_receives_);
  std::ranges::fill(local_sends_, Input(nullptr, 0, type_));
  local_sends_[rank_map_->local_rank(root)] = result;
  local_.move(local_call(CallKind::gather));
}

void Hierarchical::all_gather(const Call& call, std::size_t longest) {
  begin(node_.rank_map(), call, node_.rank_map().most_waves());
  if (codec_) reserve_slots();
  network_.count_round();
  std::ranges::copy(call.receives, outputs_.begin());
  const bool is_shared = call.kind == CallKind::all_gather_shared;
  run(
      longest, [&](Step step) { expect_results(step); },
      [&](Step step) { share_result(step, chunk_of(call.sends[me_], step)); },
      [&](Step step) { is_shared ? await_results(step) : spread_results(step); });
  if (is_shared) rounds_.next();
}

// The root's node sends each other node a share, and those exchange their shares.
void Hierarchical::broadcast(const Call& call) {
  begin(node_.rank_map(), call, node_.rank_map().most_waves());
  const Output data = call.receives[call.root];
  const int source = rank_map_->node_of(call.root);
  const std::size_t longest = cut(data, data, source);
  network_.count_round();
  if (rank_map_->nodes() > 2) network_.count_round();

  if (rank_map_->node() != source) {
    return run(
        longest,
        [&](Step step) {
          receive(Batch::parts_in, step, rank_map_->carrier(source, me_),
                  chunk_of(outputs_[me_], step));
          expect_results(step);
        },
        [&](Step step) {
          await(Batch::parts_in, step);
          send_results(step, chunk_of(outputs_[me_], step), source);
        },
        [&](Step step) { spread_results(step); });
  }
  run(longest, [&](Step step) {
    await(Batch::parts_out, step);
    for (int position = local_ranks_; position < rank_map_->size(); ++position) {
      const int owner = rank_map_->in_queue(source, position);
      const Output part = chunk_of(outputs_[owner], step);
      if (local_ranks_ > 1 && part.count != 0) {
        std::ranges::fill(local_sends_, part.slice(0, me_ == call.root ? part.count : 0));
        std::ranges::fill(local_receives_, part.slice(0, 0));
        local_receives_[rank_map_->local_rank(call.root)] = part;
        Call local = local_call(CallKind::broadcast);
        local.count = part.count;
        local_.move(local);
      }
      if (rank_map_->carrier(source, owner) == me_) send(Batch::parts_out, step, owner, part);
    }
  });
}

void Hierarchical::exchange(const Call& call, std::size_t longest) {
  begin(node_.rank_map(), call, node_.rank_map().size());
  network_.count_round();
  const int node = rank_map_->node();
  const int size = rank_map_->size();
  // Ranks start on different peers, so that none is sent to by all at once.
  const auto remote = [&](int turn) {
    return rank_map_->in_queue(
        node, local_ranks_ + (turn + rank_map_->local_rank(me_)) % (size - local_ranks_));
  };
  run(
      longest,
      [&](Step step) {
        await(Batch::parts_in, step);
        for (int turn = 0; turn < size - local_ranks_; ++turn) {
          receive(Batch::parts_in, step, remote(turn), chunk_of(call.receives[remote(turn)], step));
        }
      },
      [&](Step step) {
        await(Batch::parts_out, step);
        for (int turn = 0; turn < size - local_ranks_; ++turn) {
          send(Batch::parts_out, step, remote(turn), chunk_of(call.sends[remote(turn)], step));
        }
        deal(call.sends, 0, step, local_sends_);
        deal(call.receives, 0, step, local_receives_);
        local_.move(local_call(CallKind::all_to_all));
      });
}

}  // namespace shoal
