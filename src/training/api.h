// The sharded step, and the regions of checkpoints.
// The bindings include no other header of this layer.

#pragma once

#include "training/device_steps.h"
#include "training/errors.h"
#include "training/exchange.h"
#include "training/gradient_store.h"
#include "training/optimizer.h"
#include "training/plan.h"
#include "training/regions.h"
#include "training/step.h"
