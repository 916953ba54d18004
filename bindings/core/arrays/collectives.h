#pragma once

#include "array_group.h"

namespace shoal::array_binding {

void define_collectives(pybind11::class_<ArrayGroup>& group);

}  // namespace shoal::array_binding
