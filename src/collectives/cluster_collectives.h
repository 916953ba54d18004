#pragma once

#include "collectives/collectives.h"
#include "collectives/relay.h"
#include "collectives/roll_call.h"

namespace shoal {

// The algorithms for a group that spans nodes. A call whose data fits on every rank's slip is done
// by its roll call. Any other then goes to the relay.
class ClusterCollectives final : public Collectives {
 public:
  ClusterCollectives(shm::Node& node, Network& network, Rounds& rounds);

  void agree(const Call& call) override;
  void move(const Call& call) override;
  void reduce_scatter(const Call& call) override;
  void reduce(const Call& call, Input input, Output output) override;

 private:
  template <class Body>
  void guarded(const Body& body);

  std::optional<std::size_t> write_slip(const Call& call);
  void read_slips(const Call& call) const;
  void move_long(Call call, std::size_t longest);

  shm::Node& node_;
  Network& network_;
  const Roster& roster_;
  int me_;
  RollCall roll_call_;
  Relay relay_;
};

}  // namespace shoal
