#pragma once

#include <optional>

#include "collectives/cluster/two_stages.h"
#include "collectives/node/rounds.h"

namespace shoal {

// The check that starts every call of a group that spans nodes. It has the same pattern whatever
// the call: a round in each node, an all-gather among the leaders in log2(nodes) steps, and another
// round in each node. Each rank may add an eager payload, so a short call needs nothing more.
//
// A node's record is its ranks' signatures folded into one, and their eager payloads, either one
// after the other or reduced to one. The table is all nodes' records.
//
// A record also says which of the node's ranks came last, and when. Hosts share no clock, but their
// leaders all end a handshake at about the same moment, so times count from the previous one's end.
class Handshake {
 public:
  static constexpr int most_nodes = 2048;

  struct Verdict {
    bool is_all_eager;
    std::size_t longest;  // The largest that any rank gave.
  };

  Handshake(shm::Node& node, Network& network, Rounds& rounds);

  // How long an eager payload may be: if it is reduced or is its node's only one, and otherwise.
  [[nodiscard]] std::size_t room_alone() const { return room_; }
  [[nodiscard]] std::size_t room_among_others() const { return room_ / node_.size(); }

  // Where to write the eager payload for the next take().
  [[nodiscard]] std::byte* eager_slot() const;

  // Throws if ranks disagree. `eager_bytes` is empty for a rank whose data does not fit. With
  // `stages`, eager payloads are reduced.
  Verdict take(const Call& call, std::size_t longest, std::optional<std::size_t> eager_bytes,
               const TwoStages* stages = nullptr);

  // These read the table, until the next take().

  // By node.
  std::span<const std::byte* const> reduced_eager_payloads(std::size_t offset);

  template <class Visit>
  void for_each_eager_payload(const Visit& visit) const {
    for (int node = 0; node < rank_map_.nodes(); ++node) {
      const std::byte* at = records_[node] + sizeof(Header);
      for (const int rank : rank_map_.members(node)) {
        const std::size_t bytes = length_at(at);
        visit(rank, std::span(at + sizeof bytes, bytes));
        at += footprint(bytes);
      }
    }
  }

 private:
  struct Header {
    Signature signature;
    std::uint32_t bytes;  // Of the record, with this header.
    std::uint8_t agrees;
    std::uint8_t is_all_eager;
    std::uint16_t last_rank = 0;
    std::chrono::nanoseconds last_came_after{};
  };

  // An eager payload follows its length.
  static std::size_t length_at(const std::byte* at);
  static std::size_t footprint(std::size_t bytes) {
    return sizeof bytes + round_up(bytes, sizeof bytes);
  }
  static Header header_at(const std::byte* record);
  static void fold(Header& into, const Header& other);

  [[nodiscard]] std::byte* table() const;
  [[nodiscard]] std::byte* eager_slot_of(int local_rank) const;
  void write_record(Header header, std::span<const Signature> signatures, const TwoStages* stages);
  void gather_records();
  Header read_table();
  void charge_wait(const Header& all, Clock::time_point node_complete_at) const;
  [[noreturn]] void explain_mismatch(const Call& call);

  shm::Node& node_;
  const RankMap& rank_map_;
  Network& network_;
  Rounds& rounds_;
  std::size_t room_;
  // The leader writes its eager payload to the table before the first round, when others may still
  // be reading the last call's. So calls take turns with the two halves of the table's area.
  bool in_second_half_ = false;
  Clock::time_point previous_end_ = Clock::now();  // For the leader.

  std::vector<const std::byte*> records_;  // By node.
  std::vector<const std::byte*> sources_;
  std::vector<double> factors_;
};

}  // namespace shoal
