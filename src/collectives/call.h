#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "shoal/array.h"
#include "shoal/reduction.h"
#include "shoal/wire.h"

namespace shoal {

enum class CallKind : std::uint8_t {
  barrier,
  broadcast,
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  all_gather_shared,
  gather,
  scatter,
  all_to_all,
  rejected,
};

std::string_view name_of(CallKind kind);

// A collective, as one rank makes it.
struct Call {
  CallKind kind = CallKind::barrier;
  DataType type = DataType::byte;
  std::size_t count = 0;  // Of the array that the rank would name the call by.
  int root = -1;
  Reduction reduction{};
  // By rank: what goes to it, and where what comes from it goes. Empty for the calls in which
  // every rank has `count` elements and reduces them all.
  std::span<const Input> sends{};
  std::span<const Output> receives{};
  std::string_view rejection{};
  Wire wire{};
};

inline std::size_t longest_of(std::span<const Input> pieces) {
  std::size_t longest = 0;
  for (const Input& piece : pieces) longest = std::max(longest, piece.bytes());
  return longest;
}

// How a rank's data will reach its peers.
enum class Supply : std::uint8_t {
  nothing,  // It has none for them.
  staged,   // The first chunk is in the staging area.
  offered,  // Its pair slots say where in its heap the data is.
};

// What a rank says about a call in the call's first round.
struct Signature {
  std::uint64_t number;  // The group's first call is 1.
  std::uint64_t count;
  // A hash of each (sender, receiver, count) that the rank sends, minus those that it receives.
  // The ranks' balances add up to zero if every pair of them agrees, however uneven the counts.
  std::uint64_t balance;
  std::uint64_t label;
  std::uint64_t longest;  // The bytes in its longest piece; the longest of all sets the rounds.
  double factor;
  std::int32_t root;
  CallKind kind;
  DataType type;
  ReduceOp op;
  Supply supply;
};

Signature sign(const Call& call, int rank, std::string_view label);

// All that two signatures can show without the others.
bool is_same_call(const Signature& first, const Signature& second);

bool all_agree(std::span<const Signature> signatures);

// "all_reduce(float32[1024], sum)"
std::string describe(const Signature& signature);

// The same with all that only the caller knows, such as uneven counts.
std::string describe(const Call& call, std::string_view label);

}  // namespace shoal
