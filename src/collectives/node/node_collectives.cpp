#include "collectives/node/node_collectives.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "collectives/overlap.h"
#include "kernels/copy/copy.h"
#include "kernels/reduce/reduce.h"

namespace shoal {
namespace {

// An output this large will not stay in the cache, so it is written around it.
constexpr std::size_t streaming_bytes = 8 * mib;

// A direct call has a second round, which pays off from pieces of this size.
constexpr std::size_t smallest_direct_piece = 4 * kib;

template <class Byte>
std::span<Byte> chunk_of(ArrayView<Byte> array, std::size_t offset, std::size_t chunk) {
  const std::size_t bytes = array.bytes();
  if (offset >= bytes) return {};
  return {array.data + offset, std::min(chunk, bytes - offset)};
}

std::span<const std::byte> bytes_of(Input array) {
  return {array.data, array.bytes()};
}

}  // namespace

NodeCollectives::NodeCollectives(shm::Node& node, Rounds& rounds)
    : node_(node),
      rounds_(rounds),
      me_(node.rank()),
      size_(node.size()),
      staging_(node.segment(), me_, size_),
      sources_(size_),
      destinations_(size_),
      factors_(size_),
      input_slices_(size_),
      output_slices_(size_) {
  for (int step = 1; step < size_; ++step) others_.push_back((me_ + step) % size_);
  for (int rank = 0; rank < size_; ++rank) windows_.emplace_back(node.peer(rank));
}

// Runs the first round. Unless the call turns out direct, every first chunk is then staged.
template <class Stage>
NodeCollectives::Start NodeCollectives::start(const Call& call, Supply supply, std::size_t longest,
                                              const Stage& stage_first) {
  if (supply == Supply::staged) stage_first();
  bool any_staged = false;
  bool any_offered = false;
  const bool is_one_line = size_ == 2 && (longest <= cache_line || supply == Supply::offered);
  const auto signatures = rounds_.agree(
      call, supply, longest, is_one_line ? staging_.next_pair_slot(others_[0]) : nullptr);
  for (int rank = 0; rank < size_; ++rank) {
    const Signature& signature = signatures[rank];
    any_staged |= signature.supply == Supply::staged;
    any_offered |= signature.supply == Supply::offered;
    longest = std::max<std::size_t>(longest, signature.longest);
    factors_[rank] = signature.factor;
  }
  if (any_offered && any_staged) {
    if (supply == Supply::offered) stage_first();
    rounds_.next();
  }
  const bool direct = any_offered && !any_staged;
  if (direct) staging_.turn(Via::pair_slots);
  return {direct, longest};
}

Supply NodeCollectives::offer_pieces(std::span<const Input> sends, bool allowed) {
  std::size_t longest = 0;
  for (const int peer : others_) longest = std::max(longest, sends[peer].bytes());
  if (longest == 0) return Supply::nothing;
  if (longest < smallest_direct_piece || !allowed) return Supply::staged;
  for (const int peer : others_) {
    if (sends[peer].count == 0) continue;
    const auto address = shm::Heap::mine().address_of(bytes_of(sends[peer]));
    if (!address) return Supply::staged;
    const Offer offer{*address, {}};
    std::memcpy(staging_.pair_slot(peer), &offer, sizeof offer);
  }
  return Supply::offered;
}

NodeCollectives::Offer NodeCollectives::offer_from(int peer) const {
  Offer offer{};
  std::memcpy(&offer, staging_.pair_slot(peer), sizeof offer);
  return offer;
}

const std::byte* NodeCollectives::offered_input(int peer, std::size_t bytes) {
  const shm::HeapAddress address = offer_from(peer).input;
  windows_[peer].cover(address, bytes);
  return windows_[peer].at(address);
}

// A rank that has given up may be reusing the buffer that we have just read. It reports its failure
// first, so if we read anything that it wrote afterwards, we see the report too.
void NodeCollectives::end_direct() {
  std::atomic_thread_fence(std::memory_order_acquire);
  node_.throw_if_failed();
  rounds_.next();
}

// A broadcast slot is written once, on the first peer's behalf.
kernels::Copy NodeCollectives::staging_copy(Via via, int peer, std::span<const std::byte> part,
                                            bool streamed) const {
  if (via == Via::broadcast_slot && peer != others_[0]) return {};
  return {staging_.outgoing(via, peer), part.data(), part.size(), streamed && !part.empty()};
}

void NodeCollectives::stage(Via via, std::span<const Input> sends, std::size_t offset,
                            std::size_t chunk, bool streamed) {
  for (const int peer : others_) {
    const kernels::Copy part =
        staging_copy(via, peer, chunk_of(sends[peer], offset, chunk), streamed);
    kernels::copy_together({&part, 1});
  }
}

void NodeCollectives::combine(const Call& call, std::size_t bytes, std::size_t destinations) {
  if (bytes == 0) return;
  kernels::reduce({call.type, call.reduction.op, sources_, factors_,
                   std::span(destinations_).first(destinations), bytes / size_of(call.type)});
}

void NodeCollectives::combine_into(const Call& call, std::span<std::byte> to, bool streaming) {
  destinations_[0] = to.data();
  if (!streaming) return combine(call, to.size(), 1);
  alignas(cache_line) std::array<std::byte, 8 * kib> result;
  destinations_[0] = result.data();
  for (std::size_t done = 0; done < to.size(); done += result.size()) {
    const std::size_t bytes = std::min(result.size(), to.size() - done);
    combine(call, bytes, 1);
    kernels::stream(to.data() + done, result.data(), bytes);
    for (const std::byte*& source : sources_) source += bytes;
  }
}

void NodeCollectives::agree(const Call& call) {
  rounds_.agree(call, Supply::nothing, 0);
}

// A part that is not in its place yet is copied there once the ranks have agreed. An input may lie
// in another rank's part, so it is put aside before that rank can write.
void NodeCollectives::all_gather_shared(const Call& call) {
  const Output place = call.receives[me_];
  const bool is_in_place = call.sends[me_].data == place.data;
  InputCopies copies;
  const bool overlaps = overlap_of(call.sends, call.receives, me_) != Overlap::none;
  const Input part =
      overlaps && !is_in_place ? copies.make(call.sends.first(1))[0] : call.sends[me_];
  const auto signatures = rounds_.agree(call, is_in_place ? Supply::nothing : Supply::staged, 0);
  if (!std::ranges::contains(signatures, Supply::staged, &Signature::supply)) return;
  if (!is_in_place) kernels::copy(place.data, part.data, part.bytes());
  rounds_.next();
}

void NodeCollectives::move(const Call& call) {
  if (call.kind == CallKind::all_gather_shared) return all_gather_shared(call);
  InputCopies copies;
  const Overlap overlap = overlap_of(call.sends, call.receives, me_);
  const auto sends = overlap == Overlap::shifted ? copies.make(call.sends) : call.sends;
  const bool same_for_all = call.kind == CallKind::broadcast || call.kind == CallKind::all_gather;
  const Via via = same_for_all ? staging_.to_all() : Via::pair_slots;
  std::size_t chunk = staging_.capacity(via);
  // A broadcast's readers have nothing to do until the first chunk is there, nor its root during
  // the last.
  if (call.kind == CallKind::broadcast && !node_.is_crowded()) {
    const std::size_t quarter = std::bit_floor(call.count * size_of(call.type) / 4);
    chunk = std::min(chunk, quarter < 8 * kib ? chunk : std::min(quarter, 32 * kib));
  }

  const Supply supply = offer_pieces(sends, overlap == Overlap::none);
  const std::size_t my_longest = longest_of(sends);
  const bool chooses =
      call.root >= 0 && supply == Supply::staged && my_longest > chunk && !node_.is_crowded();
  const bool streaming = chooses && store_chooser_.should_stream(my_longest);
  const auto [direct, longest] =
      start(call, supply, my_longest, [&] { stage(via, sends, 0, chunk, streaming); });
  const auto started = chooses ? Clock::now() : Clock::time_point();

  std::size_t total = 0;
  for (const Output& receive : call.receives) total += receive.bytes();
  const bool streams_output = total >= streaming_bytes && overlap == Overlap::none;
  const auto delivery = [&](std::span<std::byte> to, const std::byte* from) -> kernels::Copy {
    if (to.empty() || to.data() == from) return {};
    return {to.data(), from, to.size(), streams_output};
  };

  // This rank's own piece goes first, since another may be about to overwrite it.
  if (direct) {
    kernels::Copy own = delivery(chunk_of(call.receives[me_], 0, longest), sends[me_].data);
    for (const int peer : others_) {
      const auto to = chunk_of(call.receives[peer], 0, longest);
      const std::byte* from = to.empty() ? nullptr : offered_input(peer, to.size());
      kernels::copy_together(std::array{std::exchange(own, {}), delivery(to, from)});
    }
    return end_direct();
  }
  for (std::size_t offset = 0;; rounds_.next()) {
    staging_.turn(via);
    const std::size_t next = offset + chunk;
    kernels::Copy own = delivery(chunk_of(call.receives[me_], offset, chunk),
                                 chunk_of(sends[me_], offset, chunk).data());
    if (size_ == 1) kernels::copy_together({&own, 1});
    for (const int peer : others_) {
      kernels::copy_together(std::array{
          std::exchange(own, {}),
          delivery(chunk_of(call.receives[peer], offset, chunk), staging_.incoming(via, peer)),
          staging_copy(via, peer, chunk_of(sends[peer], next, chunk), streaming)});
    }
    offset = next;
    if (offset >= longest) break;
  }
  if (chooses) store_chooser_.record(Clock::now() - started, longest - chunk);
}

void NodeCollectives::reduce_scatter(const Call& call) {
  InputCopies copies;
  const Overlap overlap = overlap_of(call.sends, call.receives, me_);
  const auto sends = overlap == Overlap::shifted ? copies.make(call.sends) : call.sends;
  const Output output = call.receives[me_];
  const bool streaming = output.bytes() >= streaming_bytes && output.data != sends[me_].data;
  const std::size_t chunk = staging_.capacity(Via::pair_slots);

  const auto [direct, longest] =
      start(call, offer_pieces(sends, overlap == Overlap::none), longest_of(sends),
            [&] { stage(Via::pair_slots, sends, 0, chunk); });

  if (direct) {
    if (output.count != 0) {
      for (const int peer : others_) sources_[peer] = offered_input(peer, output.bytes());
      sources_[me_] = sends[me_].data;
      combine_into(call, {output.data, output.bytes()}, streaming);
    }
    return end_direct();
  }
  for (std::size_t offset = 0;;) {
    staging_.turn(Via::pair_slots);
    const auto to = chunk_of(output, offset, chunk);
    for (const int peer : others_) sources_[peer] = staging_.pair_slot(peer);
    sources_[me_] = chunk_of(sends[me_], offset, chunk).data();
    combine_into(call, to, streaming);
    offset += chunk;
    if (offset >= longest) return;
    stage(Via::pair_slots, sends, offset, chunk);
    rounds_.next();
  }
}

// Each rank owns one slice of the vector: it combines all ranks' values there, and hands out the
// result. Only for short vectors is it quicker that every rank combines the whole.
void NodeCollectives::reduce(const Call& call, Input input, Output output) {
  InputCopies copies;
  if (overlap_of(input, output) == Overlap::shifted) input = copies.make({&input, 1}).front();
  const std::size_t bytes = input.bytes();
  // Where ranks take turns on the CPUs, what counts is the number of rounds and the total work.
  const std::size_t if_crowded = call.root >= 0 ? bytes : 128 * kib / size_;
  const std::size_t longest_whole =
      node_.is_crowded() ? std::max(if_crowded, 16 * kib) : (size_ == 2 ? 8 : 2) * kib;
  if (bytes <= std::min(longest_whole, staging_.capacity(staging_.to_all()))) {
    return reduce_whole(call, input, output);
  }

  const std::size_t longest = round_up(divide_up(bytes, size_), cache_line);
  const std::size_t slice = longest / size_of(call.type);
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t first = std::min(rank * slice, input.count);
    const std::size_t count = std::min(slice, input.count - first);
    input_slices_[rank] = input.slice(first, count);
    output_slices_[rank] = gets_result(call, me_) ? output.slice(first, count) : Output();
  }

  Supply supply = Supply::staged;
  if (bytes >= shm::smallest_shared_buffer && size_ > 1) {
    shm::Heap& heap = shm::Heap::mine();
    const auto from = heap.address_of(bytes_of(input));
    const bool one_array = !from || !gets_result(call, me_) || output.data == input.data;
    if (const auto to = one_array ? from : heap.address_of(bytes_of(output))) {
      const Offer offer{*from, *to};
      for (const int peer : others_) std::memcpy(staging_.pair_slot(peer), &offer, sizeof offer);
      supply = Supply::offered;
    }
  }

  try {
    const auto stage_first = [&] {
      stage(Via::pair_slots, input_slices_, 0, staging_.capacity(Via::pair_slots));
    };
    if (start(call, supply, longest, stage_first).direct) return reduce_direct(call, input, output);
  } catch (...) {
    const bool mismatch = node_.has_failed() && node_.failure().kind() == ErrorKind::mismatch;
    if (supply == Supply::offered && gets_result(call, me_) && !mismatch) {
      shm::Heap::mine().withdraw(bytes_of(output));
    }
    throw;
  }
  reduce_staged(call, longest);
}

void NodeCollectives::reduce_whole(const Call& call, Input input, Output output) {
  const Via via = staging_.to_all();
  start(call, Supply::staged, input.bytes(), [&] {
    if (size_ > 1) kernels::copy(staging_.outgoing(via, others_[0]), input.data, input.bytes());
  });
  staging_.turn(via);
  if (!gets_result(call, me_)) return;
  for (const int peer : others_) sources_[peer] = staging_.incoming(via, peer);
  sources_[me_] = input.data;
  destinations_[0] = output.data;
  combine(call, input.bytes(), 1);
}

// Two rounds per chunk. The owner writes the result over the values that it was sent, so the pair
// slots go back full.
void NodeCollectives::reduce_staged(const Call& call, std::size_t longest) {
  const std::size_t chunk = staging_.capacity(Via::pair_slots);
  for (std::size_t offset = 0;;) {
    staging_.turn(Via::pair_slots);
    const auto mine = chunk_of(input_slices_[me_], offset, chunk);
    std::size_t destinations = 0;
    sources_[me_] = mine.data();
    if (gets_result(call, me_)) {
      destinations_[destinations++] = chunk_of(output_slices_[me_], offset, chunk).data();
    }
    for (const int peer : others_) {
      sources_[peer] = staging_.pair_slot(peer);
      if (gets_result(call, peer)) destinations_[destinations++] = staging_.pair_slot(peer);
    }
    combine(call, mine.size(), destinations);
    rounds_.next();

    staging_.turn(Via::pair_slots);
    for (const int peer : others_) {
      const auto to = chunk_of(output_slices_[peer], offset, chunk);
      const auto next = chunk_of(input_slices_[peer], offset + chunk, chunk);
      kernels::copy_together(
          std::array{kernels::Copy{to.data(), staging_.pair_slot(peer), to.size()},
                     staging_copy(Via::pair_slots, peer, next, false)});
    }
    offset += chunk;
    if (offset >= longest) return;
    rounds_.next();
  }
}

// The owner reads its slice of every input and writes its slice of every output, in one pass.
void NodeCollectives::reduce_direct(const Call& call, Input input, Output output) {
  node_.throw_if_failed();
  const Input mine = input_slices_[me_];
  const std::ptrdiff_t skip = mine.data - input.data;
  std::size_t destinations = 0;
  sources_[me_] = mine.data;
  if (gets_result(call, me_)) destinations_[destinations++] = output.data + skip;
  for (const int peer : others_) {
    const Offer offer = offer_from(peer);
    shm::HeapWindow& window = windows_[peer];
    window.cover(offer.input, input.bytes());
    window.cover(offer.output, input.bytes());
    sources_[peer] = window.at(offer.input) + skip;
    if (gets_result(call, peer)) destinations_[destinations++] = window.at(offer.output) + skip;
  }
  combine(call, mine.bytes(), destinations);
  end_direct();
}

}  // namespace shoal
