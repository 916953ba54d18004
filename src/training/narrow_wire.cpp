#include "training/narrow_wire.h"

#include <utility>

#include "training/digest.h"

namespace shoal::training {

template <class Array>
Array NarrowWire::own_slice(int bucket, Array weights) const {
  const Range mine = plan_.slice(plan_.buckets()[bucket], comm_.rank());
  return weights.slice(mine.first, mine.count());
}

void NarrowWire::reduce_scatter(int bucket, std::size_t first, std::span<const Input> inputs,
                                Output output, double factor) {
  comm_.reduce_scatter(inputs, output, Reduction::premul_sum(factor),
                       {format_, &buckets_.at(bucket).residuals[first]});
}

Output NarrowWire::exact_piece(int parameter) {
  const Placement& placement = plan_.parameters()[parameter];
  const Range mine = plan_.slice(plan_.buckets()[placement.bucket], comm_.rank());
  const Range piece = placement.in_bucket.within(mine);
  const Output slice(buckets_.at(placement.bucket).exact.data(), mine.count(),
                     placement.shape.type);
  return slice.slice(piece.first - mine.first, piece.count());
}

void NarrowWire::forget_residuals() {
  for (auto& [bucket, entry] : buckets_) entry.residuals.clear();
}

void NarrowWire::restart(int bucket, Input weights) {
  buckets_[bucket].exact.clear();
  adopt_edits(bucket, weights);
}

void NarrowWire::adopt_edits(int bucket, Input weights) {
  if (!rounds(bucket)) return;
  Entry& entry = buckets_.at(bucket);
  const Input mine = own_slice(bucket, weights);
  const std::uint64_t hash = digest_of(mine);
  if (std::exchange(entry.published, hash) == hash && !entry.exact.empty()) return;
  entry.exact.assign(mine.data, mine.data + mine.bytes());
}

void NarrowWire::settle(int bucket, Output weights) {
  std::ranges::copy(buckets_.at(bucket).exact, own_slice(bucket, weights).data);
}

void NarrowWire::publish(int bucket, Output weights, bool is_shared) {
  Entry& entry = buckets_.at(bucket);
  const Output mine = own_slice(bucket, weights);
  const Input exact(entry.exact.data(), mine.count, mine.type);
  const Wire wire{.format = format_, .as_difference = true};
  is_shared ? comm_.all_gather_shared(exact, weights, wire)
            : comm_.all_gather(exact, weights, wire);
  entry.published = digest_of(mine);
}

}  // namespace shoal::training
