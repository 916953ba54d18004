#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "shoal/store.h"

namespace shoal {

/// This process's place in the job that a launcher started.
///
///     const auto launch = shoal::Launch::find();
///     shoal::Communicator comm(*launch.meet(), launch.rank, launch.size);
struct Launch {
  /// How the ranks learn where their store is.
  enum class Route {
    address,  ///< Rank 0 keeps it at `host` and `port`.
    agent,    ///< torchrun keeps it there.
    derived,  ///< Rank 0 keeps it on `host`, at a port that follows from `job`.
    pmi,      ///< Rank 0 tells the others through MPICH's or Intel MPI's launcher,
    pmix,     ///< or through Open MPI's.
  };

  /// Reads the environment. Without a launcher, the job is this process.
  static Launch find();

  /// Collective. Returns a store that all ranks share, which may be dropped once a group has formed
  /// on it. Waits out a host whose name or port is not up yet, and calls `check_interrupt`, which
  /// may throw, about 20 times a second.
  [[nodiscard]] std::unique_ptr<Store> meet(
      std::chrono::milliseconds timeout = std::chrono::minutes(30),
      std::function<void()> check_interrupt = {}) const;

  /// "torchrun", "Open MPI", "MPICH", "Intel MPI", "srun", "PyTorchJob", "TrainJob",
  /// "RANK and WORLD_SIZE" or "none".
  std::string launcher = "none";
  int rank = 0;
  int size = 1;

  /// Among the ranks of this host, as the launcher counts them.
  int local_rank = 0;
  int local_size = 1;

  [[nodiscard]] bool is_on_one_host() const;

  /// Under Open MPI 5, meet() leaves an idle child process so that MPI can still start afterwards.
  /// Clear this to go without one, if neither the program nor any library of its will load MPI.
  bool may_load_mpi = true;

  Route route = Route::address;
  std::string host;
  int port = 0;
  /// Tells this job from others. A store admits only ranks that know it.
  std::string job;
};

}  // namespace shoal
