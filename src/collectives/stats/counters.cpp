#include "collectives/stats/counters.h"

namespace shoal {

void Counters::add(const Counters& part, std::span<const int> ranks) {
  for (std::size_t total = 0; total < totals; ++total) values[total] += part.values[total];
  for (int peer = 0; peer < std::ssize(ranks); ++peer) {
    for (const Column column : {bytes_sent, bytes_received, time, waiting}) {
      of(ranks[peer], column) += part.of(peer, column);
    }
  }
}

void Counters::write_to(Stats& stats) const {
  using std::chrono::nanoseconds;
  stats.calls = values[calls];
  stats.messages = values[messages];
  stats.time = nanoseconds(values[call_time] + values[message_time]);
  stats.network.bytes_sent = values[network_bytes];
  stats.network.messages_sent = values[network_messages];
  stats.network.rounds = values[network_rounds];
  stats.peers.resize((values.size() - totals) / columns);
  for (int peer = 0; peer < std::ssize(stats.peers); ++peer) {
    stats.peers[peer] = {of(peer, bytes_sent), of(peer, bytes_received),
                         nanoseconds(of(peer, time)), nanoseconds(of(peer, waiting))};
  }
}

}  // namespace shoal
