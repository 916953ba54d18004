#include "optim/device_weights.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "tensors.h"

namespace shoal::torch_binding {

void DeviceWeights::take(std::span<const ParameterSpec> specs) {
  auto index = static_cast<int>(plan_.parameters().size() - specs.size());
  for (const ParameterSpec& spec : specs) {
    if (!spec.is_local) spec.move_to(place(index, spec.flattened(spec.tensor)));
    ++index;
  }
}

// Buckets are made one at a time, so that the old memory can be freed as the new is taken.
at::Tensor DeviceWeights::place(int parameter, const at::Tensor& flat) {
  const training::Placement& placement = plan_.parameters()[parameter];
  buckets_.resize(plan_.buckets().size());
  at::Tensor& whole = buckets_[placement.bucket];
  if (!whole.defined()) {
    const auto count = static_cast<std::int64_t>(plan_.buckets()[placement.bucket].count);
    whole = at::zeros({count}, flat.options());
  }
  const at::Tensor part = part_of(whole, placement.in_bucket).copy_(flat);
  return at::from_blob(
      memory_of(parameter).data, part.sizes(), [whole](void*) {}, whole.options(), whole.device());
}

Output DeviceWeights::memory_of(int parameter) const {
  const training::Placement& placement = plan_.parameters()[parameter];
  return array_of(buckets_[placement.bucket], true)
      .slice(placement.in_bucket.first, placement.shape.count);
}

at::Tensor DeviceWeights::piece(int parameter) const {
  const training::Placement& placement = plan_.parameters()[parameter];
  return part_of(part_of(buckets_[placement.bucket], placement.in_bucket), placement.piece);
}

}  // namespace shoal::torch_binding
