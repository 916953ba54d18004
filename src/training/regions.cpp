#include "training/regions.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "base/fail.h"

namespace shoal::training {
namespace {

using Corners = std::map<Dims, std::int64_t>;

std::int64_t volume_of(const Dims& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

bool lies_in(const Region& region, const Dims& shape) {
  if (region.offset.size() != shape.size() || region.shape.size() != shape.size()) return false;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (region.offset[dim] < 0 || region.offset[dim] >= shape[dim]) return false;
    if (region.shape[dim] < 1 || region.shape[dim] > shape[dim] - region.offset[dim]) return false;
  }
  return true;
}

// Differencing a region's indicator function along each dimension leaves +1 or -1 at its corners.
void add_corners(const Region& region, const Dims& shape, std::int64_t weight, Corners& sum) {
  std::vector corners{std::pair(region.offset, weight)};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (region.offset[dim] + region.shape[dim] == shape[dim]) continue;
    for (std::size_t near = corners.size(); near-- > 0;) {
      auto [far, sign] = corners[near];
      far[dim] += region.shape[dim];
      corners.emplace_back(std::move(far), -sign);
    }
  }
  for (const auto& [corner, sign] : corners) sum[corner] += sign;
}

}  // namespace

std::optional<Region> overlap_of(const Region& one, const Region& other) {
  Region both = one;
  for (std::size_t dim = 0; dim < one.shape.size(); ++dim) {
    const std::int64_t end =
        std::min(one.offset.at(dim) + one.shape[dim], other.offset.at(dim) + other.shape.at(dim));
    both.offset[dim] = std::max(one.offset[dim], other.offset[dim]);
    both.shape[dim] = end - both.offset[dim];
    if (both.shape[dim] <= 0) return std::nullopt;
  }
  return both;
}

Dims dense_strides(const Dims& shape, const Dims& dim_order) {
  Dims strides(shape.size());
  std::int64_t stride = 1;
  for (auto dim = dim_order.rbegin(); dim != dim_order.rend(); ++dim) {
    strides.at(*dim) = stride;
    stride *= shape[*dim];
  }
  return strides;
}

std::vector<std::pair<std::int64_t, Region>> cut_range(const Dims& shape, const Dims& dim_order,
                                                       std::int64_t first, std::int64_t count) {
  if (count == 0) return {};
  if (first < 0 || count < 0 || first + count > volume_of(shape)) {
    fail(ErrorKind::invalid_argument, "a tensor of {} elements has no run of {} from element {}",
         volume_of(shape), count, first);
  }
  const Dims strides = dense_strides(shape, dim_order);
  std::vector<std::pair<std::int64_t, Region>> regions;
  while (count != 0) {
    Region region{Dims(shape.size()), shape};
    for (const std::int64_t dim : dim_order) {
      region.offset[dim] = first / strides[dim] % shape[dim];
      if (first % strides[dim] == 0 && strides[dim] <= count) {
        region.shape[dim] = std::min(count / strides[dim], shape[dim] - region.offset[dim]);
        break;
      }
      region.shape[dim] = 1;
    }
    const std::int64_t volume = volume_of(region.shape);
    regions.emplace_back(first, std::move(region));
    first += volume;
    count -= volume;
  }
  return regions;
}

// Differencing is linear and invertible, so the regions sum to the whole if and only if corners do.
bool tile(const Dims& shape, std::span<const Region> regions) {
  if (std::ranges::count(shape, 0) != 0) return regions.empty();
  Corners sum{{Dims(shape.size()), -1}};
  for (const Region& region : regions) {
    if (!lies_in(region, shape)) return false;
    add_corners(region, shape, 1, sum);
  }
  return std::ranges::all_of(sum, [](const auto& corner) { return corner.second == 0; });
}

}  // namespace shoal::training
