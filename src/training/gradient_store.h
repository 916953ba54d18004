#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shoal/array.h"
#include "training/plan.h"

namespace shoal::training {

// One parameter's gradient on this rank, as backward made it.
struct LocalGradient {
  int parameter;
  Input values;
  std::shared_ptr<void> owner;
  std::function<void()> await_values{};  // For those that are still on their way from a device.
};

// What the program has done to a parameter's gradient. It costs nothing until the gradient is used.
struct GradientEdit {
  enum class Kind : std::uint8_t { scale, zero, discard };

  void then(const GradientEdit& later) {
    kind = std::max(kind, later.kind);
    factor = kind == Kind::scale ? factor * later.factor : 1;
    unseen_factors = kind == Kind::scale ? unseen_factors + later.unseen_factors : 0;
  }

  Kind kind = Kind::scale;
  double factor = 1;
  int unseen_factors = 0;  // Those that only a device knows, and has applied already.
};

// The mean of the ranks' gradients, of which each rank holds its piece. This class knows which
// there are, and a subclass has their values. Only reduce() changes those, so a rank may read its
// peers' pieces whenever it has no reduction under way. One thread at a time may use it.
class GradientStore {
 public:
  explicit GradientStore(const Plan& plan) : plan_(plan) {}
  GradientStore(const GradientStore&) = delete;
  GradientStore& operator=(const GradientStore&) = delete;
  virtual ~GradientStore() = default;

  // Makes room for the parameters that the plan has gained.
  virtual void grow() { entries_.resize(plan_.parameters().size()); }

  // Whether some rank has given the parameter a gradient since it was last discarded. All ranks
  // agree on this.
  [[nodiscard]] bool exists(int parameter) const { return entries_[parameter].exists; }

  // What its stored values are to be multiplied by after `edit`, or nothing if it is zeros.
  [[nodiscard]] std::optional<double> factor_of(int parameter, const GradientEdit& edit) const {
    const Entry& entry = entries_[parameter];
    const bool has_values =
        entry.exists && entry.is_stored && edit.kind == GradientEdit::Kind::scale;
    return has_values ? std::optional(entry.factor * edit.factor) : std::nullopt;
  }

  // Equal on ranks whose edits have the same effect. There is an edit for each parameter, or none.
  [[nodiscard]] std::uint64_t hash(std::span<const GradientEdit> edits) const;
  void apply(std::span<const GradientEdit> edits);

  // Adds the mean over ranks of `factor` times their gradients for a bucket's members, of which a
  // rank may have any number. Collective. Calls `on_progress` often.
  virtual void reduce(int bucket, std::span<const LocalGradient> gradients, double factor,
                      const std::function<void()>& on_progress) = 0;

  // After some reductions: `given` marks the parameters that any rank had a gradient for.
  // Collective.
  void conclude(std::span<const std::uint8_t> given);

  // Drops what earlier reductions have carried over to make up for their rounding.
  virtual void forget_rounding() {}

  // Ends reductions that were started, and that a failed rank will never join.
  virtual void abandon() {}

 protected:
  struct Entry {
    bool exists = false;
    bool is_stored = false;  // Otherwise the gradient is zeros, whatever its memory holds.
    double factor = 1;       // Still to be applied to the piece and to its magnitudes.
  };

  // Finds how large each whole gradient is. Collective.
  virtual void measure() = 0;

  const Plan& plan_;
  std::vector<Entry> entries_;
};

}  // namespace shoal::training
