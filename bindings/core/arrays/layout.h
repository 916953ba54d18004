// The types and strides of DLPack tensors.

#pragma once

#include <optional>

#include "dlpack.h"
#include "kernels/api.h"
#include "shoal/array.h"

namespace shoal::array_binding {

std::optional<DataType> type_of(const dlpack::Tensor& tensor);

std::size_t count_of(const dlpack::Tensor& tensor);

inline std::byte* first_of(const dlpack::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
}

// Whether the elements lie in logical order, aligned and with no gaps.
bool is_dense(const dlpack::Tensor& tensor);

kernels::Strided strided(const dlpack::Tensor& tensor);

}  // namespace shoal::array_binding
