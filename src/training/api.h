// The sharded step, and the regions of checkpoints.
// The bindings include no other header of this layer.

#pragma once

#include "training/agreement.h"
#include "training/digest.h"
#include "training/errors.h"
#include "training/host_shards.h"
#include "training/optimizer.h"
#include "training/regions.h"
