#pragma once

#include <array>
#include <optional>

#include "collectives/cluster/channels.h"
#include "collectives/cluster/two_stages.h"
#include "collectives/cluster/wire_codec.h"
#include "collectives/node/node_collectives.h"

namespace shoal {

// Long calls across nodes, which the ranks have already agreed on.
//
// Each rank owns a piece of the data. Every node reduces its values for that piece to one part, and
// its carrier for the owner (see RankMap) sends that part. The owner combines the parts into the
// result and sends it to its carrier on each node, which spreads it there. So a byte crosses the
// network once per node, and all of a node's ranks carry some. A node works on as many pieces at
// once as it has ranks: a wave.
//
// Pieces move a chunk at a time. A step takes one chunk of every piece through the phases of the
// call, and each phase runs one step behind the one before it, so the network is busy meanwhile.
// On a narrow wire, a chunk is packed just before it is sent and unpacked where it arrives.
class Hierarchical {
 public:
  Hierarchical(shm::Node& node, Network& network, Rounds& rounds);

  // `longest` is the bytes in the longest piece of any rank. Inputs and outputs are apart, or in
  // place, or for reduce_scatter aligned.
  void reduce_scatter(const Call& call, std::size_t longest, bool is_aligned);
  void reduce(const Call& call, Input input, Output output);
  void all_gather(const Call& call, std::size_t longest);
  void broadcast(const Call& call);
  // Each piece goes straight to its rank.
  void exchange(const Call& call, std::size_t longest);

 private:
  using Step = std::size_t;

  void begin(const RankMap& rank_map, const Call& call, int lanes);
  void reserve_slots();
  void feed_back(std::size_t results);
  void begin_reduction(const Call& call);
  std::size_t cut(Input input, Output output, int idle_node);
  template <class... Phases>
  void run(std::size_t longest, const Phases&... phases);

  template <class Array>
  [[nodiscard]] Array chunk_of(Array piece, Step step) const;
  template <class Array>
  bool deal(std::span<const Array> pieces, int wave, Step step, std::vector<Array>& hands) const;
  [[nodiscard]] Output slot(Step step, int index, std::size_t count) const;
  [[nodiscard]] Output result_slot(Step step, int wave, std::size_t count) const;
  template <class Visit>
  void for_each_carried(const Visit& visit) const;
  void send(int batch, Step step, int peer, Input data);
  void receive(int batch, Step step, int peer, Output room);
  void await(int batch, Step step) const;
  [[nodiscard]] Call local_call(CallKind kind) const;

  void expect_parts(Step step);
  void send_parts(Step step);
  void combine_parts(Step step, Output result);
  void expect_results(Step step);
  void send_results(Step step, Input result, int idle_node = -1);
  void share_result(Step step, Input result);
  void await_results(Step step);
  void spread_results(Step step);
  void deliver_to_root(Step step, int root);

  shm::Node& node_;
  Network& network_;
  Rounds& rounds_;
  NodeCollectives local_;
  std::optional<RankMap> flat_;  // With each rank as a node of its own.

  // Of the call under way.
  const RankMap* rank_map_ = nullptr;
  int me_ = 0;
  int local_ranks_ = 0;
  int waves_ = 0;
  DataType type_ = DataType::byte;
  std::size_t chunk_ = 0;  // In elements.
  Step steps_ = 0;
  std::optional<TwoStages> stages_;
  WireCodec codec_;
  int slots_ = 0;  // In a step.
  std::span<std::byte> staging_;
  std::vector<Input> inputs_;    // By owner.
  std::vector<Output> outputs_;  // By owner.
  std::array<const std::byte*, Batch::depth> own_parts_{};

  // Working space, kept so that a call allocates nothing.
  std::vector<Input> local_sends_;
  std::vector<Output> local_receives_;
  std::vector<const std::byte*> sources_;
};

}  // namespace shoal
