#include "training/gradient_store.h"

#include <bit>

#include "base/numbers.h"

namespace shoal::training {

std::uint64_t GradientStore::hash(std::span<const GradientEdit> edits) const {
  std::uint64_t hash = 0;
  for (std::size_t i = 0; i < edits.size(); ++i) {
    const GradientEdit& edit = edits[i];
    const bool is_idle =
        edit.kind == GradientEdit::Kind::scale && edit.factor == 1 && edit.unseen_factors == 0;
    if (!entries_[i].exists || is_idle) continue;
    hash = scramble(scramble(hash + 4 * i + static_cast<int>(edit.kind)) +
                    std::bit_cast<std::uint64_t>(edit.factor) + edit.unseen_factors);
  }
  return hash;
}

void GradientStore::apply(std::span<const GradientEdit> edits) {
  for (std::size_t i = 0; i < edits.size(); ++i) {
    Entry& entry = entries_[i];
    if (edits[i].kind != GradientEdit::Kind::scale) {
      entry = {entry.exists && edits[i].kind == GradientEdit::Kind::zero, false, 1};
    } else if (entry.exists) {
      entry.factor *= edits[i].factor;
    }
  }
}

void GradientStore::conclude(std::span<const std::uint8_t> given) {
  for (std::size_t i = 0; i < entries_.size(); ++i) entries_[i].exists |= given[i] != 0;
  measure();
}

}  // namespace shoal::training
