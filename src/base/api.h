// Settings, clocks, sizes and per-process state.
// The bindings include no other header of this layer.

#pragma once

#include "base/clock.h"
#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"
