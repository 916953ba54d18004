#include "optim/device_measure.h"

#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>

#include "tensors.h"

namespace shoal::torch_binding {
namespace {

bool can_measure(at::TensorList tensors, MeasureKernel kernel) {
  return kernel != nullptr &&
         !std::ranges::contains(tensors, at::kDouble, &at::Tensor::scalar_type);
}

}  // namespace

at::Tensor sum_of_squares(at::TensorList tensors, MeasureKernel kernel) {
  if (can_measure(tensors, kernel)) return measure_each(tensors, kernel)[0].sum();
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const at::Tensor& flat : tensors) by_type[flat.scalar_type()].push_back(flat);
  std::vector<at::Tensor> norms;
  for (const auto& [type, same] : by_type)
    norms.append_range(at::_foreach_norm(same, 2, at::kDouble));
  return at::stack(norms).square().sum();
}

at::Tensor measure_each(at::TensorList tensors, MeasureKernel kernel) {
  if (!can_measure(tensors, kernel)) {
    return at::stack({at::stack(at::_foreach_norm(tensors, 2, at::kDouble)).square(),
                      at::stack(at::_foreach_norm(tensors, INFINITY)).to(at::kDouble)});
  }
  std::vector<Input> arrays;
  for (const at::Tensor& flat : tensors) arrays.emplace_back(array_of(flat, false));
  const c10::Device device = tensors[0].device();
  const c10::DeviceGuard guard(device);
  const auto bytes = static_cast<std::int64_t>(gpu::room_to_measure(arrays));
  const at::Tensor room = at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
  at::Tensor results = at::empty({2, std::ssize(arrays)}, room.options().dtype(at::kDouble));
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  kernel({device.index(), device.is_cpu() ? nullptr : stream.native_handle()}, arrays,
         array_of(room, true).data, results.mutable_data_ptr<double>());
  return results;
}

}  // namespace shoal::torch_binding
