#pragma once

#include <vector>

#include "collectives/collectives.h"
#include "collectives/node/rounds.h"
#include "collectives/node/store_chooser.h"
#include "kernels/copy/copy.h"
#include "transport/shm/staging.h"

namespace shoal {

// The algorithms for ranks that share memory. Ranks here are local ranks.
//
// A piece is what one rank has for one other. A staged call moves the pieces through the staging
// area a chunk at a time, one round per chunk. A direct call, possible when every rank's pieces are
// in its heap, reads them where they lie, between two rounds. Sums go in rank order either way.
class NodeCollectives final : public Collectives {
 public:
  NodeCollectives(shm::Node& node, Rounds& rounds);

  void agree(const Call& call) override;
  void move(const Call& call) override;
  void reduce_scatter(const Call& call) override;
  void reduce(const Call& call, Input input, Output output) override;

 private:
  using Via = shm::Staging::Via;

  // What an offering rank leaves in its pair slot for a peer.
  struct Offer {
    shm::HeapAddress input;
    shm::HeapAddress output;
  };

  struct Start {
    bool direct;
    std::size_t longest;
  };

  template <class Stage>
  Start start(const Call& call, Supply supply, std::size_t longest, const Stage& stage_first);
  Supply offer_pieces(std::span<const Input> sends, bool allowed);
  [[nodiscard]] Offer offer_from(int peer) const;
  const std::byte* offered_input(int peer, std::size_t bytes);
  void end_direct();
  void all_gather_shared(const Call& call);

  [[nodiscard]] kernels::Copy staging_copy(Via via, int peer, std::span<const std::byte> part,
                                           bool streamed) const;
  void stage(Via via, std::span<const Input> sends, std::size_t offset, std::size_t chunk,
             bool streamed = false);
  void combine(const Call& call, std::size_t bytes, std::size_t destinations);

  void combine_into(const Call& call, std::span<std::byte> to, bool streaming);

  void reduce_whole(const Call& call, Input input, Output output);
  void reduce_staged(const Call& call, std::size_t longest);
  void reduce_direct(const Call& call, Input input, Output output);

  [[nodiscard]] static bool gets_result(const Call& call, int rank) {
    return call.root < 0 || call.root == rank;
  }

  shm::Node& node_;
  Rounds& rounds_;
  int me_;
  int size_;
  std::vector<int> others_;  // From the next rank on, so that ranks do not all start on the same.
  shm::Staging staging_;
  std::vector<shm::HeapWindow> windows_;
  StoreChooser store_chooser_;

  // Working space, kept so that a call allocates nothing.
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<double> factors_;
  std::vector<Input> input_slices_;
  std::vector<Output> output_slices_;
};

}  // namespace shoal
