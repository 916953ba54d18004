#include "collectives/cluster/cluster_collectives.h"

#include <cstring>

#include "collectives/overlap.h"

namespace shoal {
namespace {

// The eager payload of a call with a different piece for each rank starts with where each piece is.
using Offset = std::uint32_t;

bool has_a_piece_for_each(const Call& call) {
  return call.kind == CallKind::scatter || call.kind == CallKind::all_to_all;
}

void move_bytes(Output to, const std::byte* from) {
  if (to.count != 0 && to.data != from) std::memmove(to.data, from, to.bytes());
}

}  // namespace

ClusterCollectives::ClusterCollectives(shm::Node& node, Network& network, Rounds& rounds)
    : node_(node),
      network_(network),
      rank_map_(node.rank_map()),
      me_(rank_map_.rank()),
      handshake_(node, network, rounds),
      hierarchical_(node, network, rounds) {}

// A call that fails may have transfers under way, and its caller is about to free their memory.
template <class Body>
void ClusterCollectives::guarded(const Body& body) {
  const auto stop = [&](const char* reason) {
    node_.abort(reason);
    network_.shut_down();
  };
  try {
    body();
  } catch (const std::exception& error) {
    stop(error.what());
    throw;
  } catch (...) {
    stop("an exception");
    throw;
  }
}

void ClusterCollectives::agree(const Call& call) {
  guarded([&] { handshake_.take(call, 0, std::nullopt); });
}

// A rank's piece for itself stays out of its eager payload.
std::optional<std::size_t> ClusterCollectives::write_eager_payload(const Call& call) {
  if (call.kind == CallKind::all_gather_shared) return std::nullopt;
  const bool is_from_root = call.kind == CallKind::broadcast || call.kind == CallKind::scatter;
  if (is_from_root ? call.root != me_ : call.root == me_) return 0;
  const std::size_t room = is_from_root ? handshake_.room_alone() : handshake_.room_among_others();
  std::byte* eager_payload = handshake_.eager_slot();

  if (!has_a_piece_for_each(call)) {
    const Input piece = call.sends[call.kind == CallKind::gather ? call.root : me_];
    if (piece.bytes() > room) return std::nullopt;
    kernels::copy(eager_payload, piece.data, piece.bytes());
    return piece.bytes();
  }
  std::size_t pieces = 0;
  for (const Input& piece : call.sends) pieces += piece.bytes();
  pieces -= call.sends[me_].bytes();
  std::size_t end = rank_map_.size() * sizeof(Offset);
  // A few offsets are let in beyond the room, since sizes tend to be powers of two.
  if (pieces + end > room + std::min(room / 16, kib)) return std::nullopt;
  for (int rank = 0; rank < rank_map_.size(); ++rank) {
    const auto offset = static_cast<Offset>(end);
    std::memcpy(eager_payload + rank * sizeof offset, &offset, sizeof offset);
    if (rank == me_) continue;
    kernels::copy(eager_payload + end, call.sends[rank].data, call.sends[rank].bytes());
    end += call.sends[rank].bytes();
  }
  return end;
}

// This rank's own piece goes first, since another may be about to overwrite it.
void ClusterCollectives::read_eager_payloads(const Call& call) const {
  move_bytes(call.receives[me_], call.sends[me_].data);
  handshake_.for_each_eager_payload([&](int rank, std::span<const std::byte> eager_payload) {
    const Output to = call.receives[rank];
    if (rank == me_ || to.count == 0) return;
    Offset offset = 0;
    if (has_a_piece_for_each(call))
      std::memcpy(&offset, &eager_payload[me_ * sizeof offset], sizeof offset);
    kernels::copy(to.data, eager_payload.data() + offset, to.bytes());
  });
}

void ClusterCollectives::move(const Call& call) {
  Handshake::Verdict verdict{};
  guarded(
      [&] { verdict = handshake_.take(call, longest_of(call.sends), write_eager_payload(call)); });
  verdict.is_all_eager ? read_eager_payloads(call) : move_long(call, verdict.longest);
}

void ClusterCollectives::move_long(Call call, std::size_t longest) {
  InputCopies copies;
  guarded([&] {
    if (call.kind == CallKind::broadcast) return hierarchical_.broadcast(call);
    const bool overlaps = overlap_of(call.sends, call.receives, me_) != Overlap::none;
    if (overlaps) call.sends = copies.make(call.sends);
    const bool to_all =
        call.kind == CallKind::all_gather || call.kind == CallKind::all_gather_shared;
    to_all ? hierarchical_.all_gather(call, longest) : hierarchical_.exchange(call, longest);
  });
}

void ClusterCollectives::reduce_scatter(const Call& call) {
  InputCopies copies;
  guarded([&] {
    const TwoStages stages(call, rank_map_);
    const std::size_t bytes = call.count * size_of(call.type);
    // An eager payload goes whole to every node, and each needs at most half of this one.
    const bool fits = bytes <= handshake_.room_alone() / 2 && TwoStages::can_do(call);
    std::size_t own_offset = 0;
    for (std::size_t rank = 0, end = 0; fits && rank < call.sends.size(); ++rank) {
      if (std::cmp_equal(rank, me_)) own_offset = end;
      kernels::copy(handshake_.eager_slot() + end, call.sends[rank].data, call.sends[rank].bytes());
      end += call.sends[rank].bytes();
    }
    const auto verdict = handshake_.take(call, longest_of(call.sends),
                                         fits ? std::optional(bytes) : std::nullopt, &stages);
    if (fits)
      return stages.finish(handshake_.reduced_eager_payloads(own_offset), call.receives[me_]);

    Call apart = call;
    const Overlap overlap = overlap_of(call.sends, call.receives, me_);
    if (overlap == Overlap::shifted) apart.sends = copies.make(call.sends);
    hierarchical_.reduce_scatter(apart, verdict.longest, overlap == Overlap::aligned);
  });
}

void ClusterCollectives::reduce(const Call& call, Input input, Output output) {
  InputCopies copies;
  guarded([&] {
    const TwoStages stages(call, rank_map_);
    const bool fits = input.bytes() <= handshake_.room_alone() && TwoStages::can_do(call);
    if (fits) kernels::copy(handshake_.eager_slot(), input.data, input.bytes());
    handshake_.take(call, 0, fits ? std::optional(input.bytes()) : std::nullopt, &stages);
    if (fits) return stages.finish(handshake_.reduced_eager_payloads(0), output);

    if (overlap_of(input, output) == Overlap::shifted) input = copies.make({&input, 1}).front();
    hierarchical_.reduce(call, input, output);
  });
}

}  // namespace shoal
