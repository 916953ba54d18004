// Settings, clocks, sizes, signals and per-process state.
// The bindings include no other header of this layer.

#pragma once

#include "base/clock.h"
#include "base/held_signals.h"
#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"
