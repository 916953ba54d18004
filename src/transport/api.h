// What `shoal doctor` asks of UCX.
// The bindings include no other header of this layer.

#pragma once

#include "transport/ucx/library.h"
