#pragma once

#include <ATen/Parallel.h>

#include <functional>

namespace shoal::torch_binding {

// A ParallelFor on torch's threads.
inline void parallel_for(std::size_t count,
                         const std::function<void(std::size_t, std::size_t)>& task) {
  at::parallel_for(0, static_cast<std::int64_t>(count), 2, task);
}

}  // namespace shoal::torch_binding
