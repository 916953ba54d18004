#pragma once

#include "shoal/communicator.h"
#include "shoal/shared_buffer.h"
