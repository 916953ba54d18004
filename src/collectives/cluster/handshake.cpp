#include "collectives/cluster/handshake.h"

#include <algorithm>
#include <cstring>

#include "collectives/cluster/channels.h"

namespace shoal {
namespace {

constexpr std::size_t table_bytes = shm::Segment::table_bytes / 2;

}  // namespace

// Every node gets every record. Between two nodes that is no more than a long call sends.
Handshake::Handshake(shm::Node& node, Network& network, Rounds& rounds)
    : node_(node),
      rank_map_(node.rank_map()),
      network_(network),
      rounds_(rounds),
      room_(std::max(128 * kib / rank_map_.nodes(), kib)),
      records_(rank_map_.nodes()) {}

std::size_t Handshake::length_at(const std::byte* at) {
  std::size_t bytes = 0;
  std::memcpy(&bytes, at, sizeof bytes);
  return bytes;
}

Handshake::Header Handshake::header_at(const std::byte* record) {
  Header header{};
  std::memcpy(&header, record, sizeof header);
  return header;
}

void Handshake::fold(Header& into, const Header& other) {
  into.agrees &= other.agrees & (is_same_call(into.signature, other.signature) ? 1 : 0);
  into.is_all_eager &= other.is_all_eager;
  into.signature.balance += other.signature.balance;
  into.signature.longest = std::max(into.signature.longest, other.signature.longest);
  if (other.last_came_after <= into.last_came_after) return;
  into.last_rank = other.last_rank;
  into.last_came_after = other.last_came_after;
}

std::byte* Handshake::table() const {
  return node_.segment().table() + (in_second_half_ ? table_bytes : 0);
}

std::byte* Handshake::eager_slot_of(int local_rank) const {
  return local_rank == 0 ? table() + sizeof(Header) : node_.segment().eager_slot(local_rank);
}

std::byte* Handshake::eager_slot() const {
  return eager_slot_of(node_.rank()) + sizeof(std::size_t);
}

Handshake::Verdict Handshake::take(const Call& call, std::size_t longest,
                                   std::optional<std::size_t> eager_bytes,
                                   const TwoStages* stages) {
  const std::size_t bytes = eager_bytes.value_or(0);
  std::memcpy(eager_slot_of(node_.rank()), &bytes, sizeof bytes);
  const auto signatures = rounds_.open(call, eager_bytes ? Supply::staged : Supply::nothing,
                                       longest, stages != nullptr ? stages->within.factor : 1);
  const StragglerDetector::Arrival last = rounds_.last_arrival();
  if (node_.rank() == 0) {
    const auto header_of = [](const Signature& signature) -> Header {
      return {signature, 0, 1, signature.supply == Supply::staged};
    };
    Header header = header_of(signatures[0]);
    for (const Signature& other : signatures.subspan(1)) fold(header, header_of(other));
    header.last_rank = rank_map_.members(rank_map_.node())[last.local_rank];
    header.last_came_after = last.time - previous_end_;
    write_record(header, signatures, stages);
    gather_records();
    previous_end_ = Clock::now();
  }
  const Header all = read_table();
  if (all.agrees == 0 || all.signature.balance != 0) explain_mismatch(call);
  charge_wait(all, last.time);
  return {all.is_all_eager != 0, all.signature.longest};
}

// This rank has waited for its node's last rank, and then its node for the last of all.
void Handshake::charge_wait(const Header& all, Clock::time_point node_complete_at) const {
  if (all.last_rank == rank_map_.rank()) return;
  const auto behind = all.last_came_after - header_at(records_[rank_map_.node()]).last_came_after;
  const auto came_at = std::min(node_complete_at + behind, Clock::now());
  rounds_.meter().charge_call(all.last_rank, came_at - rounds_.opened_at());
}

void Handshake::write_record(Header header, std::span<const Signature> signatures,
                             const TwoStages* stages) {
  std::byte* end = eager_slot_of(0);
  if (header.agrees != 0 && header.is_all_eager != 0) {
    const std::size_t own_bytes = length_at(end);
    end += footprint(own_bytes);
    for (int rank = 1; rank < node_.size() && stages == nullptr; ++rank) {
      end = std::copy_n(eager_slot_of(rank), footprint(length_at(eager_slot_of(rank))), end);
    }
    if (stages != nullptr && stages->is_needed_within(node_.size())) {
      sources_.clear();
      factors_.clear();
      for (int rank = 0; rank < node_.size(); ++rank) {
        sources_.push_back(eager_slot_of(rank) + sizeof own_bytes);
        factors_.push_back(signatures[rank].factor);
      }
      std::byte* sum = eager_slot();
      kernels::reduce({stages->type,
                       stages->within.op,
                       sources_,
                       factors_,
                       {&sum, 1},
                       own_bytes / size_of(stages->type)});
    }
  }
  header.bytes = end - table();
  std::memcpy(table(), &header, sizeof header);
}

// Bruck's all-gather. The table starts with this node's record and goes on round the ring. A leader
// that has n records gets the next n from the leader n nodes ahead.
void Handshake::gather_records() {
  const auto end_of = [&](int records) {
    std::byte* end = table();
    while (records-- > 0) end += header_at(end).bytes;
    return end;
  };
  for (int held = 1; held < rank_map_.nodes(); held *= 2) {
    network_.receive(Batch::records_in, rank_map_.leader(rank_map_.node_at(held)), Channel::records,
                     {end_of(held), table() + table_bytes});
    network_.send(Batch::records_out, rank_map_.leader(rank_map_.node_at(-held)), Channel::records,
                  {table(), end_of(std::min(held, rank_map_.nodes() - held))}, false);
    network_.count_round();
    rounds_.await(Batch::records_in);
  }
  rounds_.await(Batch::records_out);
}

Handshake::Header Handshake::read_table() {
  rounds_.next();
  const std::byte* record = table();
  in_second_half_ = !in_second_half_;
  Header all = header_at(record);
  for (int steps = 0; steps < rank_map_.nodes(); ++steps) {
    const Header header = header_at(record);
    if (steps > 0) fold(all, header);
    records_[rank_map_.node_at(steps)] = record;
    record += header.bytes;
  }
  return all;
}

std::span<const std::byte* const> Handshake::reduced_eager_payloads(std::size_t offset) {
  sources_.clear();
  for (const std::byte* record : records_) {
    sources_.push_back(record + sizeof(Header) + sizeof(std::size_t) + offset);
  }
  return sources_;
}

// Every rank has seen the same table, so all come here, and can fill another with details.
void Handshake::explain_mismatch(const Call& call) {
  const std::string text = describe(call, rounds_.label());
  const std::size_t bytes = text.copy(reinterpret_cast<char*>(eager_slot()), room_among_others());
  std::memcpy(eager_slot_of(node_.rank()), &bytes, sizeof bytes);
  rounds_.next();
  if (node_.rank() == 0) {
    write_record({{}, 0, 1, 1}, {}, nullptr);
    gather_records();
  }
  read_table();
  std::vector<std::string> texts(rank_map_.size());
  for_each_eager_payload([&](int rank, std::span<const std::byte> eager_payload) {
    texts[rank].assign(reinterpret_cast<const char*>(eager_payload.data()), eager_payload.size());
  });
  rounds_.raise_mismatch(texts);
}

}  // namespace shoal
