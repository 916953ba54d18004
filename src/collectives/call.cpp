#include "collectives/call.h"

#include <algorithm>
#include <array>
#include <format>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace shoal {
namespace {

std::uint64_t hash_piece(std::uint64_t sender, std::uint64_t receiver, std::uint64_t count) {
  return scramble(scramble(sender << 32 | receiver) + count);
}

bool is_reduction(CallKind kind) {
  return kind == CallKind::all_reduce || kind == CallKind::reduce ||
         kind == CallKind::reduce_scatter;
}

template <class Array>
std::string describe_counts(std::string_view verb, std::span<const Array> arrays) {
  std::vector<std::size_t> counts;
  for (const Array& array : arrays) counts.push_back(array.count);
  if (std::ranges::all_of(counts, [](std::size_t count) { return count == 0; })) return "";
  return std::format(", {} {}", verb, counts);
}

}  // namespace

std::string_view name_of(CallKind kind) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"barrier", "broadcast", "all_reduce", "reduce", "reduce_scatter", "all_gather",
       "all_gather_shared", "gather", "scatter", "all_to_all", "an invalid call"});
  static_assert(names.size() == static_cast<std::size_t>(CallKind::rejected) + 1);
  return names.at(std::to_underlying(kind));
}

Signature sign(const Call& call, int rank, std::string_view label) {
  Signature signature{};
  signature.count = call.count;
  signature.factor = call.reduction.factor;
  signature.root = call.root;
  signature.kind = call.kind;
  signature.type = call.type;
  signature.op = call.reduction.op;
  if (!label.empty() && call.kind != CallKind::rejected) {
    signature.label = std::hash<std::string_view>()(label);
  }
  signature.label += 2 * static_cast<std::uint64_t>(call.wire.format) + call.wire.as_difference;
  for (std::size_t peer = 0; peer < call.sends.size(); ++peer) {
    signature.balance += hash_piece(rank, peer, call.sends[peer].count) -
                         hash_piece(peer, rank, call.receives[peer].count);
  }
  return signature;
}

bool is_same_call(const Signature& first, const Signature& second) {
  return first.kind == second.kind && first.type == second.type && first.op == second.op &&
         first.root == second.root && first.label == second.label &&
         (!is_reduction(first.kind) || first.count == second.count);
}

bool all_agree(std::span<const Signature> signatures) {
  std::uint64_t balance = 0;
  for (const Signature& other : signatures) {
    if (!is_same_call(signatures.front(), other)) return false;
    balance += other.balance;
  }
  return balance == 0;
}

std::string describe(const Signature& signature) {
  if (signature.kind == CallKind::rejected) return std::string(name_of(signature.kind));
  if (signature.kind == CallKind::barrier) return "barrier()";
  std::string text =
      std::format("{}({}[{}]", name_of(signature.kind), name_of(signature.type), signature.count);
  if (is_reduction(signature.kind)) text += std::format(", {}", name_of(signature.op));
  if (signature.root >= 0) text += std::format(", root {}", signature.root);
  return text + ")";
}

std::string describe(const Call& call, std::string_view label) {
  std::string text = describe(sign(call, 0, label));
  if (call.kind == CallKind::rejected) return std::format("{}: {}", text, call.rejection);
  const bool sends_vary = call.kind == CallKind::all_to_all || call.kind == CallKind::scatter ||
                          call.kind == CallKind::reduce_scatter;
  const bool receives_vary = call.kind == CallKind::all_to_all || call.kind == CallKind::gather ||
                             call.kind == CallKind::all_gather;
  if (sends_vary) text += describe_counts("sending", call.sends);
  if (receives_vary) text += describe_counts("receiving", call.receives);
  if (call.wire.format != WireFormat::exact) {
    text += std::format(", {}{} on the wire", name_of(call.wire.format),
                        call.wire.as_difference ? " differences" : "");
  }
  if (!label.empty()) text += std::format(", for {}", label);
  return text;
}

}  // namespace shoal
