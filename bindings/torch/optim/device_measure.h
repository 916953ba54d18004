#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/gpu/api.h"

namespace shoal::torch_binding {

// It comes from another module, which is loaded only if the kernels are turned on.
using MeasureKernel = decltype(&gpu::measure);

// For flat tensors, none of them empty: a row with the sum of each one's squares, and a row with
// its largest magnitude, in float64. Without a kernel, torch's operators read the tensors twice.
at::Tensor measure_each(at::TensorList tensors, MeasureKernel kernel);

// The sum of that first row, as a scalar.
at::Tensor sum_of_squares(at::TensorList tensors, MeasureKernel kernel);

}  // namespace shoal::torch_binding
