#include "inference/model.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"

namespace shoal::inference {
namespace {

void require(bool holds, const char* part) {
  if (!holds) fail(ErrorKind::invalid_argument, "the sizes of the model's {} do not fit", part);
}

bool fits(const Norm& norm, std::size_t width) {
  return norm.weight.size() == width && (norm.bias.empty() || norm.bias.size() == width);
}

// The sum of their outputs, or 0 unless they can all take the same prepared inputs.
std::size_t outputs_of(const std::vector<Linear>& linears, std::size_t width) {
  std::size_t outputs = 0;
  for (const Linear& linear : linears) {
    const bool is_alike = linear.matrix.columns == width && linear.join == Linear::Join::none &&
                          linear.matrix.type == linears[0].matrix.type;
    if (!is_alike) return 0;
    outputs += linear.matrix.rows;
  }
  return outputs;
}

}  // namespace

void check(const Model& model) {
  const std::size_t width = model.embedding.matrix.columns;
  const std::vector<std::size_t>& groups = model.group_sizes;
  require(model.head_size > 0 && !groups.empty() && std::ranges::min(groups) > 0, "heads");
  require(kernels::weight_bytes(model.cache_type) > 1, "cache");
  require(model.positions.size() % width == 0, "position embeddings");
  require(fits(model.final_norm, width) && model.head.matrix.columns == width, "output layer");
  require(!model.layers.empty(), "layers");

  const std::size_t queries = std::reduce(groups.begin(), groups.end()) * model.head_size;
  for (const Layer& layer : model.layers) {
    require(fits(layer.attention_norm, width) && fits(layer.mlp_norm, width), "norms");
    for (const Norm* norm : {&layer.query_norm, &layer.key_norm}) {
      require(norm->weight.empty() || fits(*norm, model.head_size), "query and key norms");
    }
    require(outputs_of(layer.projections, width) == queries + 2 * groups.size() * model.head_size &&
                layer.attention_output.matrix.columns == queries &&
                layer.attention_output.outputs() == width && layer.scale > 0,
            "attention");
    const std::size_t inner = layer.mlp_output.matrix.columns;
    const std::size_t count = layer.expansions.size();
    require((count == 1 || count == 2) && outputs_of(layer.expansions, width) == count * inner &&
                layer.expansions[0].matrix.rows == inner && layer.mlp_output.outputs() == width,
            "MLP");
  }
}

}  // namespace shoal::inference
