#pragma once

#include <memory>
#include <vector>

#include "kernels/matmul/matrix.h"

namespace shoal::inference {

// Copies share the weights.
struct Matrix : kernels::PackedMatrix {
  std::shared_ptr<std::byte> memory;
};

// This rank's part of a linear layer or an embedding table.
struct Linear {
  // What makes the layer's output from the ranks' products.
  enum class Join : std::uint8_t {
    none,    // The next layer takes the part as it is.
    sum,     // Each rank has some of the inputs. Only one has the bias.
    gather,  // Each rank has some of the outputs.
  };

  [[nodiscard]] std::size_t outputs() const {
    return join == Join::gather ? starts.back() : matrix.rows;
  }

  Matrix matrix;
  std::vector<float> bias;
  Join join = Join::none;
  // For a gather: each rank's first output, and then their number.
  std::vector<std::size_t> starts;
};

}  // namespace shoal::inference
