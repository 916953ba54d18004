#pragma once

#include "shoal/array.h"

namespace shoal::training {

std::uint64_t digest_of(Input array);

}  // namespace shoal::training
