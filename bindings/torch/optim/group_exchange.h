#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "training/api.h"

namespace shoal::torch_binding {

// Over any torch group, which nothing else may use.
std::unique_ptr<training::Exchange> exchange_over(c10::intrusive_ptr<c10d::ProcessGroup> group);

}  // namespace shoal::torch_binding
