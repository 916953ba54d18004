#pragma once

#include "collectives/cluster/handshake.h"
#include "collectives/cluster/hierarchical.h"
#include "collectives/collectives.h"

namespace shoal {

// The algorithms for a group that spans nodes. A call whose data fits on every rank's eager payload
// is done by its handshake. Any other then goes to the hierarchical algorithm.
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

  std::optional<std::size_t> write_eager_payload(const Call& call);
  void read_eager_payloads(const Call& call) const;
  void move_long(Call call, std::size_t longest);

  shm::Node& node_;
  Network& network_;
  const RankMap& rank_map_;
  int me_;
  Handshake handshake_;
  Hierarchical hierarchical_;
};

}  // namespace shoal
