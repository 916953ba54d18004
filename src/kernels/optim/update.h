#pragma once

#include <cstdint>

#include "kernels/optim/gradient.h"
#include "shoal/array.h"

namespace shoal::kernels {

enum class Rule : std::uint8_t {
  none,  // Only brings the masters up to date with the weights.
  sgd,
  adam,
};

// With the meanings that torch.optim gives them.
struct UpdateSettings {
  Rule rule = Rule::none;
  double learning_rate = 0;
  double weight_decay = 0;
  double beta1 = 0;  // SGD's momentum.
  double beta2 = 0;
  double epsilon = 0;
  double dampening = 0;
  bool decoupled_decay = false;
  bool amsgrad = false;
  bool nesterov = false;
  bool maximize = false;
};

// The state arrays have the weights' wide type. Those that the settings do not need are not
// touched.
struct UpdateArgs {
  // For `count` elements, starting at element `first`.
  [[nodiscard]] UpdateArgs slice(std::size_t first, std::size_t count) const {
    UpdateArgs part = *this;
    part.weights = weights.slice(first, count);
    if (gradient.data != nullptr) part.gradient = gradient.slice(first, count);
    for (std::byte** state :
         {&part.master, &part.first_moment, &part.second_moment, &part.largest_second_moment}) {
      if (*state != nullptr) *state += first * size_of(wide_type_for(weights.type));
    }
    return part;
  }

  Output weights;
  Input gradient;  // Of the weights' type or their wide type. Null data stands for zeros.
  double gradient_factor;
  // For 16-bit weights. A master that does not round to its weight is replaced by the weight, so
  // zeros are a valid start, and edits to the weights are adopted.
  std::byte* master;
  std::byte* first_moment;  // SGD's momentum buffer.
  std::byte* second_moment;
  std::byte* largest_second_moment;
  std::int64_t step;  // Counting this one.
};

// One optimizer step in one pass. An element's result does not depend on its position or the CPU.
void update(const UpdateSettings& settings, const UpdateArgs& args);

}  // namespace shoal::kernels
