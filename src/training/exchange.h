#pragma once

#include <memory>
#include <span>

#include "shoal/communicator.h"

namespace shoal::training {

// The blocking collectives that sharded training needs, from a group that nothing else uses.
class Exchange {
 public:
  virtual ~Exchange() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // The whole group, if it is Shoal's.
  virtual Communicator* communicator() { return nullptr; }

  // The ranks that this one shares memory with, or null if the group cannot tell.
  virtual Communicator* node() = 0;

  // The whole group, if it is Shoal's and spans nodes.
  virtual Communicator* cluster() { return nullptr; }

  [[nodiscard]] bool uses_network() { return size() > (node() != nullptr ? node()->size() : 1); }

  // How many bytes for each rank make a reduce_scatter efficient.
  [[nodiscard]] virtual std::size_t chunk_bytes() const = 0;

  // Sums `factor` times each rank's input for this rank. The inputs have one length.
  virtual void reduce_scatter(std::span<const Input> inputs, Output output, double factor) = 0;
  // `parts` has this rank's part in its place.
  virtual void all_gather(Output parts) = 0;
  // The same, for `parts` that the ranks of each node() share.
  virtual void all_gather_shared(Output parts) { all_gather(parts); }
  virtual void all_reduce(Output data, ReduceOp op) = 0;
  // From rank 0.
  virtual void broadcast(Output data) = 0;

  // Ends a call that another thread is waiting in.
  virtual void abort(const std::string& reason) = 0;
};

std::unique_ptr<Exchange> exchange_over(Communicator comm);

// For one process with no group.
std::unique_ptr<Exchange> solo_exchange();

// Every rank's `mine`, by rank.
std::vector<std::string> gather_texts(Exchange& exchange, const std::string& mine);

template <class T>
std::vector<T> gather_values(Exchange& exchange, const T& mine) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> all(exchange.size(), mine);
  exchange.all_gather({all.data(), all.size() * sizeof(T), DataType::uint8});
  return all;
}

}  // namespace shoal::training
