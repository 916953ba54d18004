#pragma once

#include "collectives/call.h"

namespace shoal {

// The algorithms of a group. Arguments have been validated. Each checks the call with the other
// ranks before it writes any output. One thread at a time may use them.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // The check alone.
  virtual void agree(const Call& call) = 0;

  // Copies each rank's sends to the receives that match them.
  virtual void move(const Call& call) = 0;

  // Combines the pieces for this rank into its receives, which are all the same array.
  virtual void reduce_scatter(const Call& call) = 0;

  // Gives the result to the call's root, or to all ranks if it has none.
  virtual void reduce(const Call& call, Input input, Output output) = 0;
};

}  // namespace shoal
