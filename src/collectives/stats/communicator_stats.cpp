// A Communicator's statistics.

#include "shoal/communicator.h"

#include "base/fail.h"
#include "collectives/group.h"
#include "collectives/stats/accumulator.h"

namespace shoal {
namespace {

Accumulator& accumulator_of(const Group& group) {
  if (group.is_inherited()) fail_in_forked_child();
  return *group.accumulator;
}

Stats stats_from(const Accumulator::Reading& reading, const RankMap& rank_map,
                 std::optional<int> rank) {
  Stats stats;
  stats.group = rank_map.group_name();
  stats.rank = rank;
  stats.period = reading.period;
  stats.network.connections = reading.connections;
  reading.counters.write_to(stats);
  return stats;
}

}  // namespace

std::shared_ptr<Accumulator> Group::open_accumulator() {
  return std::make_shared<Accumulator>(rank_map.size(), [this] {
    const Traffic traffic = network != nullptr ? network->traffic() : Traffic();
    Counters counters = meter.read(rounds.calls());
    counters[Counters::network_bytes] = traffic.bytes_sent;
    counters[Counters::network_messages] = traffic.messages_sent;
    counters[Counters::network_rounds] = traffic.rounds;
    return Accumulator::Reading{counters, traffic.connections};
  });
}

Group::~Group() {
  if (!is_inherited()) accumulator->close();
}

Stats Communicator::stats() const {
  return stats_from(accumulator_of(*group_).read(), group_->rank_map, rank());
}

Stats Communicator::group_stats() {
  Stats stats;
  const JobOptions options{std::nullopt, "group_stats"};
  group_->in_turn(options, [&] {
    Accumulator::Reading sum = group_->accumulator->read();
    all_reduce(std::span(&sum.counters.values[0], sum.counters.values.size()));
    all_reduce(std::span(&sum.connections, 1));
    stats = stats_from(sum, group_->rank_map, std::nullopt);
  });
  return stats;
}

void Communicator::reset_stats() {
  accumulator_of(*group_).reset();
}

Communicator Communicator::split_part(int color, const std::string& name) {
  if (color < 0) reject(std::format("split_part: the color is {}, which is negative", color));
  Communicator part = split(color, 0, name).value();
  group_->accumulator->include(part.group_->accumulator, part.group_->ranks_in_parent);
  return part;
}

}  // namespace shoal
