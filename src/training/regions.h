#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

// The rectangular regions of a tensor that ranks hold and checkpoints store.
namespace shoal::training {

using Dims = std::vector<std::int64_t>;

struct Region {
  Dims offset;
  Dims shape;
};

std::optional<Region> overlap_of(const Region& one, const Region& other);

// `dim_order` lists the dimensions from the outermost in memory to the innermost.
Dims dense_strides(const Dims& shape, const Dims& dim_order);

// Cuts a run of elements, numbered in `dim_order`, into at most two regions a dimension. Each
// region is a run too, and comes with the number of its first element.
std::vector<std::pair<std::int64_t, Region>> cut_range(const Dims& shape, const Dims& dim_order,
                                                       std::int64_t first, std::int64_t count);

// Whether the regions hold each element of a tensor exactly once. They may come from a damaged
// file.
bool tile(const Dims& shape, std::span<const Region> regions);

}  // namespace shoal::training
