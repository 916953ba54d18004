#pragma once

#include <functional>

#include "base/process.h"
#include "training/exchange.h"
#include "training/state.h"

namespace shoal::training {

// Lets one rank read a whole gradient or moment, whatever its peers' programs are doing: a
// background thread on each of them answers. It needs no lock against their steps, since values
// change only in collective calls, which the reader would be part of.
//
// A peer may still want this rank's pieces when this rank is done. So the thread goes on answering
// until all ranks have dropped their servers, or at exit for a grace period.
class ShardServer {
 public:
  // Copies this rank's piece of one parameter's slot to host memory. Any thread may call it.
  using Reader = std::function<void(Slot, Output)>;

  // Without `control`, only this rank's pieces can be read.
  ShardServer(int rank, std::shared_ptr<Exchange> control);
  ShardServer(const ShardServer&) = delete;
  ShardServer& operator=(const ShardServer&) = delete;
  ~ShardServer();

  // For the next parameter. All ranks must have done so before any reads it.
  void offer(Reader reader);

  // `pieces` says which elements of `whole` each rank has. Not collective.
  void fetch(int parameter, Slot slot, std::span<const Range> pieces, Output whole);

 private:
  struct Service;

  int rank_;
  std::uint64_t fork_depth_ = fork_depth();
  std::mutex fetch_mutex_;
  std::shared_ptr<Service> service_;
};

}  // namespace shoal::training
