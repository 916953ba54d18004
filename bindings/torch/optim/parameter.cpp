#include "optim/parameter.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "base/api.h"
#include "tensors.h"
#include "training/api.h"

namespace shoal::torch_binding {

at::Tensor ParameterSpec::flattened(const at::Tensor& like) const {
  const at::Tensor values = like.requires_grad() ? like.detach() : like;
  return (std::ranges::is_sorted(dim_order) ? values : values.permute(dim_order))
      .contiguous()
      .view(-1);
}

at::Tensor ParameterSpec::dense_gradient(const at::Tensor& gradient) const {
  const at::NoGradGuard no_grad;
  at::Tensor dense = gradient.layout() == at::kStrided ? gradient : gradient.to_dense();
  if (dense.scalar_type() != tensor.scalar_type()) {
    dense = dense.to(at::toOpMathType(tensor.scalar_type()));
  }
  if (dense.is_neg() || dense._is_zerotensor()) dense = dense.clone();
  return flattened(dense);
}

std::uint64_t ParameterSpec::form() const {
  std::uint64_t hash = group;
  for (const std::int64_t dim : dim_order) hash = scramble(scramble(hash + dim) + tensor.size(dim));
  return scramble(hash);
}

bool ParameterSpec::is_like(c10::Device device, DataType type, std::size_t count) const {
  return tensor.device() == device && is_dense_in(tensor, dim_order) &&
         data_type_for(tensor.scalar_type()) == type && std::cmp_equal(tensor.numel(), count);
}

// Where the tensor has all of a Storage, that Storage changes, so its views and aliases follow.
// Parameters must not come to share one, or they would look tied to code that saves them.
void ParameterSpec::move_to(const at::Tensor& flat) const {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (tensor.numel() != 0 && tensor.nbytes() == storage.nbytes()) {
    storage.set_data_ptr_noswap(flat.storage().set_data_ptr({}));
    storage.set_resizable(false);
  } else {
    tensor.set_data(flat.as_strided(tensor.sizes(), tensor.strides()));
  }
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

std::uint64_t digest_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to_dense().resolve_conj().resolve_neg().reshape(-1);
  if (flat.is_cpu()) return training::digest_of(array_of(flat.contiguous(), false));
  const at::Tensor words =
      at::empty({std::int64_t(divide_up(flat.nbytes(), 8))}, flat.options().dtype(at::kLong));
  words.zero_().view(at::kByte).slice(0, 0, flat.nbytes()).view(flat.scalar_type()).copy_(flat);
  return digest_on_device(words).item<std::int64_t>();
}

// The words form a table, of which the sums of rows and of columns take no memory to find. A change
// goes unseen only if it cancels in every row and in every column.
at::Tensor digest_on_device(const at::Tensor& flat) {
  constexpr std::int64_t columns = 1021;
  const at::Tensor words = flat.view(at::kLong);
  const std::int64_t in_table = words.numel() / columns * columns;
  const at::Tensor table = words.narrow(0, 0, in_table).view({in_table / columns, columns});
  const at::Tensor halves =
      at::cat({table.sum(0), table.sum(1), words.slice(0, in_table)}).view(at::kInt);
  // With plain place numbers, changes at evenly spaced places could cancel.
  const at::Tensor places = at::arange(1, 2 * halves.numel(), 2, words.options());
  return places.mul(places).mul_(places).mul_(halves).sum();
}

}  // namespace shoal::torch_binding
