#pragma once

#include <memory>
#include <vector>

#include "kernels/gradient.h"
#include "sharding/exchange.h"
#include "sharding/narrow_wire.h"
#include "sharding/state.h"

namespace shoal::sharding {

// One parameter's gradient on this rank, as backward made it.
struct LocalGradient {
  int parameter;
  Input values;
  std::shared_ptr<void> owner;
};

// What the program has done to a parameter's gradient. It costs nothing until the gradient is used.
struct GradientEdit {
  enum class Kind : std::uint8_t { scale, zero, discard };

  void then(const GradientEdit& later) {
    kind = std::max(kind, later.kind);
    factor = kind == Kind::scale ? factor * later.factor : 1;
  }

  Kind kind = Kind::scale;
  double factor = 1;
};

// The mean of the ranks' gradients, of which each rank holds its piece. One thread at a time may
// use this class.
class ShardedGradients {
 public:
  ShardedGradients(Exchange& exchange, const Plan& plan, const State& state,
                   std::optional<NarrowWire>& wire)
      : exchange_(exchange), plan_(plan), state_(state), wire_(wire) {}

  void grow() { entries_.resize(plan_.parameters().size()); }

  // Whether some rank has given the parameter a gradient since it was last discarded. All ranks
  // agree on this and on the magnitude, which is that of the whole gradient.
  [[nodiscard]] bool exists(int parameter) const { return entries_[parameter].exists; }
  [[nodiscard]] kernels::Magnitude magnitude(int parameter, const GradientEdit& edit = {}) const;

  // This rank's piece is `values` times `factor`, or zeros if `values` is null.
  struct Piece {
    Input values;
    double factor;
  };
  [[nodiscard]] Piece piece(int parameter) const;

  // Equal on ranks whose edits have the same effect. There is an edit for each parameter, or none.
  [[nodiscard]] std::uint64_t hash(std::span<const GradientEdit> edits) const;
  void apply(std::span<const GradientEdit> edits);

  // Adds the mean over ranks of `factor` times their gradients for a bucket's members, of which a
  // rank may have any number. Collective. Calls `on_progress` often.
  void reduce(int bucket, std::span<const LocalGradient> gradients, double factor,
              const std::function<void()>& on_progress);

  // After some reductions: `given` marks the parameters that any rank had a gradient for.
  // Collective.
  void conclude(std::span<const std::uint8_t> given);

 private:
  struct Entry {
    bool exists = false;
    bool is_stored = false;  // Otherwise the piece is zeros, whatever its memory holds.
    double factor = 1;       // Still to be applied to the piece and to both magnitudes.
    kernels::Magnitude of_piece;
    kernels::Magnitude of_whole;
  };

  [[nodiscard]] Input view_of(Range range, std::span<const LocalGradient> gradients,
                              Output scratch) const;

  Exchange& exchange_;
  const Plan& plan_;
  const State& state_;
  std::optional<NarrowWire>& wire_;
  std::vector<Entry> entries_;
  std::vector<double> scratch_;
};

}  // namespace shoal::sharding
