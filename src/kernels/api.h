// The kernels that the bindings call on tensors and arrays.
// The bindings include no other header of this layer.

#pragma once

#include "kernels/copy/strided.h"
#include "kernels/float8/packing.h"
#include "kernels/float8/quantize.h"
#include "kernels/optim/packed_update.h"
#include "kernels/simd/targets.h"
