#include "backend/compound.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include "collectives/api.h"

namespace shoal::torch_binding {

std::string label_of(at::TensorList tensors) {
  if (tensors.size() == 1) return {};
  std::string label = std::to_string(tensors.size()) + " tensors, of lengths";
  for (const at::Tensor& tensor : tensors) label += ' ' + std::to_string(tensor.numel());
  return label;
}

void all_reduce_many(Communicator& comm, Arrays& arrays, at::TensorList tensors,
                     Reduction reduction) {
  if (tensors.size() == 1) return comm.all_reduce(arrays.update(tensors[0]), reduction);
  std::vector<Output> all;
  all.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) all.push_back(arrays.update(tensor));
  all_reduce_each(comm, all, reduction);
}

void all_reduce_sparse(Communicator& comm, Arrays& arrays, const at::Tensor& tensor,
                       Reduction reduction) {
  const bool is_avg = reduction.op == ReduceOp::avg && tensor.is_floating_point();
  if (reduction.op != ReduceOp::sum && !is_avg) {
    comm.reject(c10::str("all_reduce: ", name_of(reduction.op), " is not defined for sparse ",
                         tensor.scalar_type(), " tensors"));
  }
  if (!tensor.is_cpu()) comm.reject("all_reduce: a sparse tensor must be on the CPU");
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor mine = tensor.coalesce();
  std::vector<std::int64_t> counts(comm.size());
  comm.all_gather(std::array{mine._nnz()}, counts);

  const auto gather_along = [&](const at::Tensor& part, std::int64_t dim) {
    std::vector<at::Tensor> parts;
    std::vector<std::int64_t> sizes = part.sizes().vec();
    for (const std::int64_t count : counts) {
      sizes[dim] = count;
      parts.push_back(at::empty(sizes, part.options()));
    }
    comm.all_gather(arrays.read(part), arrays.write(parts));
    return at::cat(parts, dim);
  };
  const at::Tensor indices = gather_along(mine._indices(), 1);
  const at::Tensor values = gather_along(mine._values(), 0);
  const at::Tensor wide =
      at::isReducedFloatingType(values.scalar_type()) ? values.to(at::kFloat) : values;
  const at::Tensor sum = at::_sparse_coo_tensor_unsafe(indices, wide, tensor.sizes(),
                                                       wide.options().layout(at::kSparse))
                             .coalesce();
  if (is_avg) sum._values().div_(comm.size());
  tensor.copy_(sum);
}

}  // namespace shoal::torch_binding
