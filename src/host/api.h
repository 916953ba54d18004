// The machine: its memory, its cores, and what `shoal doctor` finds.
// The bindings include no other header of this layer.

#pragma once

#include "host/block_cache.h"
#include "host/doctor/links.h"
#include "host/doctor/machine.h"
#include "host/doctor/schedule.h"
#include "host/huge_pages.h"
#include "host/placement.h"
