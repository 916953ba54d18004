#pragma once

#include <optional>

#include "base/parallel.h"
#include "kernels/optim/gradient.h"
#include "training/exchange.h"
#include "training/gradient_store.h"
#include "training/narrow_wire.h"
#include "training/state.h"

namespace shoal::training {

// Gradients in the host's memory.
class HostGradients final : public GradientStore {
 public:
  // `idle_cores` is empty if backward itself runs on them.
  HostGradients(Exchange& exchange, const Plan& plan, const State& state,
                std::optional<NarrowWire>& wire, ParallelFor idle_cores)
      : GradientStore(plan),
        exchange_(exchange),
        state_(state),
        wire_(wire),
        idle_cores_(std::move(idle_cores)) {}

  void grow() override;

  // Of the whole gradient after `edit`, and the same on all ranks.
  [[nodiscard]] kernels::Magnitude magnitude(int parameter, const GradientEdit& edit = {}) const;

  // This rank's piece is `values` times `factor`, or zeros if `values` is null.
  struct Piece {
    Input values;
    double factor;
  };
  [[nodiscard]] Piece piece(int parameter) const;

  void reduce(int bucket, std::span<const LocalGradient> gradients, double factor,
              const std::function<void()>& on_progress) override;
  void forget_rounding() override {
    if (wire_) wire_->forget_residuals();
  }

 private:
  struct Magnitudes {
    kernels::Magnitude of_piece;
    kernels::Magnitude of_whole;
  };

  void measure() override;
  void add_alone(const LocalGradient& gradient, double factor);
  [[nodiscard]] Input view_of(Range range, std::span<const LocalGradient> gradients,
                              Output scratch) const;

  Exchange& exchange_;
  const State& state_;
  std::optional<NarrowWire>& wire_;
  ParallelFor idle_cores_;
  std::vector<Magnitudes> magnitudes_;  // Of the gradients that are stored.
  std::vector<double> scratch_;
};

}  // namespace shoal::training
