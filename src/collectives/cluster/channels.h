#pragma once

namespace shoal {

// How the collectives share out the network's channels and batches.

struct Channel {
  static constexpr int records = 0;  // Between leaders, in a handshake.
  static constexpr int parts = 1;    // On the way to the rank that owns a piece.
  static constexpr int results = 2;  // On the way from it.
};

struct Batch {
  // How many steps of a long call are under way at once. Each has a batch of the first four kinds.
  static constexpr int depth = 3;

  static constexpr int parts_in = 0;
  static constexpr int parts_out = depth;
  static constexpr int results_in = 2 * depth;
  static constexpr int results_out = 3 * depth;
  static constexpr int records_in = 4 * depth;
  static constexpr int records_out = records_in + 1;
};

}  // namespace shoal
