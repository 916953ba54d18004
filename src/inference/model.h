// This rank's part of a decoder-only transformer with its norms before attention and the MLP.

#pragma once

#include <vector>

#include "inference/linear.h"
#include "kernels/transformer/token.h"

namespace shoal::inference {

// A layer norm if it has a bias, an RMS norm if not, and nothing without a weight.
struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;
  float epsilon = 0;
};

struct Layer {
  Norm attention_norm;
  // Their outputs, end to end, are the query heads, the key heads and the value heads.
  std::vector<Linear> projections;
  Norm query_norm;
  Norm key_norm;
  bool rotates = false;
  float scale = 1;
  // How many positions a token sees, or 0 for all.
  std::size_t window = 0;
  Linear attention_output;

  Norm mlp_norm;
  // The first goes through the activation. A second multiplies the result.
  std::vector<Linear> expansions;
  kernels::Activation activation = kernels::Activation::silu;
  Linear mlp_output;
};

struct Model {
  Linear embedding;
  // Learnt position embeddings, end to end, if it has them.
  std::vector<float> positions;
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;

  std::size_t head_size = 0;
  // How many of this rank's query heads in turn use each of its key/value heads.
  std::vector<std::size_t> group_sizes;
  kernels::WeightType cache_type = kernels::WeightType::float32;
};

// Throws unless the sizes of the parts fit together.
void check(const Model& model);

}  // namespace shoal::inference
