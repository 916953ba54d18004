#include "training/plan.h"

#include <map>

#include "base/numbers.h"

namespace shoal::training {
namespace {

// From this many elements, a gradient is reduced where it lies instead of being packed.
constexpr std::size_t smallest_large = 256 * kib;
constexpr std::size_t largest_pack = mib;

}  // namespace

std::size_t Plan::add(std::span<const ParameterShape> shapes) {
  const std::size_t first_bucket = buckets_.size();
  std::map<DataType, int> open_packs;
  for (const ParameterShape& shape : shapes) {
    Placement& placement = parameters_.emplace_back(Placement{shape});
    placement.piece = {0, shape.count};
    if (shape.is_local) continue;

    const bool is_small = shape.count < smallest_large;
    const auto pack = is_small ? open_packs.find(shape.type) : open_packs.end();
    if (pack != open_packs.end() && buckets_[pack->second].count + shape.count <= largest_pack) {
      placement.bucket = pack->second;
    } else {
      placement.bucket = static_cast<int>(buckets_.size());
      buckets_.push_back({shape.type});
      if (is_small) open_packs[shape.type] = placement.bucket;
    }
    Bucket& bucket = buckets_[placement.bucket];
    bucket.members.push_back(static_cast<int>(parameters_.size()) - 1);
    placement.in_bucket = {bucket.count, bucket.count + shape.count};
    // Parameters are aligned as torch aligns them, and no two ranks write to one cache line.
    bucket.count = round_up(placement.in_bucket.last, cache_line / size_of(shape.type));
  }

  std::size_t bytes = 0;
  for (Bucket& bucket : std::span(buckets_).subspan(first_bucket)) {
    bucket.count = round_up(bucket.count, size_ * cache_line / size_of(bucket.type));
    bucket.byte_offset = bytes;
    bytes += bucket.bytes();
    for (const int member : bucket.members) {
      parameters_[member].piece = piece(parameters_[member], rank_);
    }
  }
  return bytes;
}

Range Plan::piece(const Placement& placement, int rank) const {
  if (placement.shape.is_local) return {0, rank == rank_ ? placement.shape.count : 0};
  const Range part = slice(buckets_[placement.bucket], rank).within(placement.in_bucket);
  return {part.first - placement.in_bucket.first, part.last - placement.in_bucket.first};
}

std::vector<Range> Plan::pieces(int parameter) const {
  std::vector<Range> all(size_);
  for (int rank = 0; rank < size_; ++rank) all[rank] = piece(parameters_[parameter], rank);
  return all;
}

}  // namespace shoal::training
