#pragma once

#include "shoal/communicator.h"
#include "tensors.h"

// torch calls that take more than one of Shoal's. Each runs inside a job.
namespace shoal::torch_binding {

// What the ranks must agree on about a list of tensors.
std::string label_of(at::TensorList tensors);

// Short tensors share a call.
void all_reduce_many(Communicator& comm, Arrays& arrays, at::TensorList tensors,
                     Reduction reduction);

// Every rank gathers all ranks' entries and adds them up in the same order.
void all_reduce_sparse(Communicator& comm, Arrays& arrays, const at::Tensor& tensor,
                       Reduction reduction);

// Cuts `whole` into the given numbers of rows of `tensor`, or evenly if none are given.
template <class Array>
std::vector<Array> split_rows(Communicator& comm, const at::Tensor& tensor, Array whole,
                              std::vector<std::int64_t> rows) {
  const std::int64_t total = tensor.dim() == 0 ? 1 : tensor.size(0);
  const bool even = rows.empty();
  if (even) rows.assign(comm.size(), total / comm.size());
  if (c10::sum_integers(rows) != total || std::ranges::min(rows) < 0) {
    comm.reject(
        even ? c10::str("all_to_all: ", total, " rows do not divide among ", comm.size(), " ranks")
             : c10::str("all_to_all: split sizes ", at::IntArrayRef(rows),
                        " do not make up the tensor's ", total, " rows"));
  }
  const std::size_t width = total == 0 ? 0 : whole.count / total;
  std::vector<Array> pieces;
  std::size_t first = 0;
  for (const std::int64_t count : rows) {
    pieces.push_back(whole.slice(first, count * width));
    first += count * width;
  }
  return pieces;
}

}  // namespace shoal::torch_binding
