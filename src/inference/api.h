// The decoder, and how a model is split.
// The bindings include no other header of this layer.

#pragma once

#include "inference/decoder.h"
#include "inference/shares.h"
