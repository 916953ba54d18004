#pragma once

#include <cstdint>
#include <span>
#include <valarray>

#include "shoal/stats.h"

namespace shoal {

// The figures of Stats in one array, so that they add and subtract as a whole, and one all_reduce
// sums them over ranks. Times are in nanoseconds.
class Counters {
 public:
  enum Total {
    calls,
    messages,
    call_time,
    message_time,
    network_bytes,
    network_messages,
    network_rounds,
    totals,
  };
  enum Column { bytes_sent, bytes_received, time, waiting, columns };

  explicit Counters(std::size_t ranks) : values(totals + columns * ranks) {}

  std::uint64_t& operator[](Total total) { return values[total]; }
  std::uint64_t operator[](Total total) const { return values[total]; }
  std::uint64_t& of(int peer, Column column) { return values[place_of(peer, column)]; }
  [[nodiscard]] std::uint64_t of(int peer, Column column) const {
    return values[place_of(peer, column)];
  }

  // Adds the figures of a group whose ranks have these numbers here.
  void add(const Counters& part, std::span<const int> ranks);

  // Fills in the figures, and leaves the rest of `stats` alone.
  void write_to(Stats& stats) const;

  std::valarray<std::uint64_t> values;

 private:
  static std::size_t place_of(std::size_t peer, Column column) {
    return totals + peer * columns + column;
  }
};

}  // namespace shoal
