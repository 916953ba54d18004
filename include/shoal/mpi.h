#pragma once

// Compiled with your program, so it suits whichever MPI that uses. libshoal links none.

#include <mpi.h>

#include <chrono>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "shoal/bootstrap.h"

namespace shoal {
namespace detail {

inline void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(ErrorKind::system, "MPI failed while a group was forming: " + text.substr(0, length));
}

inline void await_mpi(MPI_Request request, const GroupOptions& options) {
  using namespace std::chrono;
  const auto start = steady_clock::now();
  for (int is_done = 0;;) {
    check_mpi(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE));
    if (is_done != 0) return;
    const auto waited = duration_cast<milliseconds>(steady_clock::now() - start);
    if (waited > options.timeout) {
      throw Error(ErrorKind::timeout, "not every rank of the MPI communicator joined group \"" +
                                          options.name + "\" within " +
                                          std::to_string(options.timeout.count()) + " ms");
    }
    if (options.check_interrupt) options.check_interrupt();
    waited < 5ms ? std::this_thread::yield() : std::this_thread::sleep_for(200us);
  }
}

inline std::vector<std::string> mpi_all_gather(MPI_Comm comm, int size, const std::string& mine,
                                               const GroupOptions& options) {
  struct Buffers {
    std::string mine, all;
    int length = 0;
    std::vector<int> lengths, starts;
  };
  // MPI cannot cancel a collective, so the buffers of one that is given up are never freed.
  Buffers& held = *new Buffers{mine, "", static_cast<int>(mine.size()), std::vector<int>(size),
                               std::vector<int>(size)};
  MPI_Request request{};
  check_mpi(
      MPI_Iallgather(&held.length, 1, MPI_INT, held.lengths.data(), 1, MPI_INT, comm, &request));
  await_mpi(request, options);
  std::exclusive_scan(held.lengths.begin(), held.lengths.end(), held.starts.begin(), 0);
  held.all.resize(held.starts.back() + held.lengths.back());
  check_mpi(MPI_Iallgatherv(held.mine.data(), held.length, MPI_BYTE, held.all.data(),
                            held.lengths.data(), held.starts.data(), MPI_BYTE, comm, &request));
  await_mpi(request, options);

  const std::unique_ptr<Buffers> finished(&held);
  std::vector<std::string> all(size);
  for (int rank = 0; rank < size; ++rank) {
    all[rank] = held.all.substr(held.starts[rank], held.lengths[rank]);
  }
  return all;
}

}  // namespace detail

/// Forms a group of the ranks of `comm`, with the same numbers. It is a collective on `comm`.
/// The group makes no use of MPI afterwards, so it may outlive `comm` and MPI_Finalize.
inline Communicator from_mpi(MPI_Comm comm, const GroupOptions& options = {}) {
  const auto require = [](bool condition, const std::string& what) {
    if (!condition) throw Error(ErrorKind::invalid_argument, "from_mpi " + what);
  };
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  require(has_started != 0 && has_ended == 0, "must be called between MPI_Init and MPI_Finalize");
  require(comm != MPI_COMM_NULL, "was given MPI_COMM_NULL");
  int is_inter = 0;
  detail::check_mpi(MPI_Comm_test_inter(comm, &is_inter));
  require(is_inter == 0, "was given an intercommunicator; MPI_Intercomm_merge makes it one group");

  int rank = 0;
  int size = 0;
  detail::check_mpi(MPI_Comm_rank(comm, &rank));
  detail::check_mpi(MPI_Comm_size(comm, &size));
  const auto all_gather = [&](const std::string& mine) {
    return detail::mpi_all_gather(comm, size, mine, options);
  };
  return form_group(all_gather, rank, size, options);
}

}  // namespace shoal
