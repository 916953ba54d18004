#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "base/process.h"
#include "training/exchange.h"
#include "training/plan.h"

namespace shoal::training {

// A block of weights in one file that the node's ranks share. Each rank maps it twice:
//   settled  a shared view, which only the optimizer writes
//   visible  a copy-on-write view, which the model uses
// The visible view follows the settled one, except on pages that this rank's program has written
// to. So an edit stays with its rank until the ranks have compared theirs.
//
// If the kernel cannot do that, both are one private mapping, and every page counts as edited.
class WeightBlock {
 public:
  // Collective.
  WeightBlock(Exchange& exchange, std::size_t bytes, bool allow_sharing);

  [[nodiscard]] std::byte* settled() const { return settled_.data(); }
  [[nodiscard]] std::byte* visible() const { return has_two_views() ? visible_.data() : settled(); }
  [[nodiscard]] std::size_t bytes() const { return settled_.size(); }

  // Whether the other ranks see what this one writes to the settled view.
  [[nodiscard]] bool is_shared() const { return is_shared_; }

  // Looks for edits, and returns whether there may be any. The calls below work on what it found.
  bool find_edits();

  // Equal on two ranks if they made the same edits to these bytes.
  [[nodiscard]] std::uint64_t hash_edits(Range bytes) const;

  // Copies the edits in these bytes to the settled view.
  void settle_edits(Range bytes) const;

  // Whether this process has forked since the file was made. The child would see it change.
  [[nodiscard]] bool is_seen_by_a_child() const { return has_two_views() && forks_ != forks(); }
  // Leaves the old file to such children. Collective. Follow with drop_edits().
  void move_to_new_file(Exchange& exchange);

  // Makes the visible view follow the settled one again.
  void drop_edits();

 private:
  [[nodiscard]] bool has_two_views() const { return visible_.data() != nullptr; }
  [[nodiscard]] Descriptor make_file(Exchange& exchange, std::size_t bytes) const;
  template <class Visit>
  void for_each_edit(Range bytes, const Visit& visit) const;

  Mapping settled_;
  Mapping visible_;
  bool is_alone_;  // Then there is one view, and nobody to compare edits with.
  bool is_shared_ = false;
  std::uint64_t forks_ = forks();
  Descriptor next_file_;       // One that only the settled view has moved to.
  std::vector<Range> edited_;  // Runs of whole pages, in order.
};

}  // namespace shoal::training
