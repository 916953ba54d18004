#pragma once

#include <map>

#include "shoal/communicator.h"
#include "training/plan.h"

namespace shoal::training {

// Sends gradients and weights between nodes in a narrow format, and keeps what makes up for its
// rounding.
//
// A gradient's rounding error is added to the next gradient. For weights, a rank updates an exact
// copy of its slice of each bucket, and publishes how that differs from what the model has. So only
// a step's change is rounded, and the error is part of the next difference.
//
// Below, `weights` is all of a bucket, as the model has it.
class NarrowWire {
 public:
  NarrowWire(Communicator& comm, const Plan& plan, WireFormat format)
      : comm_(comm), plan_(plan), format_(format) {}

  // As Exchange's, for the elements of a bucket's slices from `first` on.
  void reduce_scatter(int bucket, std::size_t first, std::span<const Input> inputs, Output output,
                      double factor);

  // Whether the bucket's weights are rounded on the wire. If not, there is no exact copy.
  [[nodiscard]] bool rounds(int bucket) const {
    return narrows(format_, plan_.buckets()[bucket].type);
  }
  Output exact_piece(int parameter);

  void forget_residuals();

  // Takes the weights as exact. A new bucket starts with this.
  void restart(int bucket, Input weights);
  // Takes this rank's slice as exact if anything but publish() has changed it.
  void adopt_edits(int bucket, Input weights);
  // Overwrites this rank's slice with the exact copy.
  void settle(int bucket, Output weights);
  // Collective. `is_shared` says whether a node's ranks have one copy of the weights.
  void publish(int bucket, Output weights, bool is_shared);

 private:
  struct Entry {
    std::vector<std::byte> exact;
    std::uint64_t published = 0;  // A hash of this rank's slice of the weights.
    std::map<std::size_t, Residuals> residuals;
  };

  template <class Array>
  [[nodiscard]] Array own_slice(int bucket, Array weights) const;

  Communicator& comm_;
  const Plan& plan_;
  WireFormat format_;
  std::map<int, Entry> buckets_;
};

}  // namespace shoal::training
