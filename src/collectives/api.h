// What the torch backend needs beyond shoal/communicator.h.
// The bindings include no other header of this layer.

#pragma once

#include "collectives/close_last.h"
#include "collectives/coalesce.h"
#include "collectives/progress/deadlock.h"
#include "collectives/progress/thread_pool.h"
#include "collectives/progress/uninterruptible.h"
