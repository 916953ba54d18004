#include "collectives/overlap.h"

#include <algorithm>

namespace shoal {
namespace {

// Calls that give all ranks the same array list it many times over.
template <class Array>
bool repeats(std::span<const Array> arrays, std::size_t index) {
  return index > 0 && arrays[index].data == arrays[index - 1].data &&
         arrays[index].count == arrays[index - 1].count;
}

template <class Array>
Input hull(std::span<const Array> arrays) {
  const std::byte* first = nullptr;
  const std::byte* last = nullptr;
  for (const Array& array : arrays) {
    if (array.count == 0) continue;
    if (first == nullptr || array.data < first) first = array.data;
    if (last == nullptr || array.data + array.bytes() > last) last = array.data + array.bytes();
  }
  return {first, static_cast<std::size_t>(last - first), DataType::byte};
}

}  // namespace

Overlap overlap_of(std::span<const Input> sends, std::span<const Output> receives, int rank) {
  if (overlap_of(hull(sends), hull(receives)) == Overlap::none) return Overlap::none;
  const auto me = static_cast<std::size_t>(rank);
  Overlap worst = Overlap::none;
  for (std::size_t to = 0; to < sends.size(); ++to) {
    if (repeats(sends, to) && to != me + 1) continue;
    for (std::size_t from = 0; from < receives.size(); ++from) {
      // Nothing is written for a piece that is where it should be.
      if (from == me && receives[me].data == sends[me].data) continue;
      const Overlap overlap = overlap_of(sends[to], receives[from]);
      // No peer reads this rank's own piece, and each element of it is read before it is written.
      if (to == me && overlap == Overlap::aligned && receives[from].data == receives[me].data) {
        continue;
      }
      worst = std::max(worst, overlap);
    }
  }
  return worst;
}

std::span<const Input> InputCopies::make(std::span<const Input> inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Input& input = inputs[i];
    if (!repeats(inputs, i)) storage_.emplace_back(input.data, input.data + input.bytes());
    copies_.emplace_back(storage_.back().data(), input.count, input.type);
  }
  return copies_;
}

}  // namespace shoal
