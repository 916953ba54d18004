// Built against the installed package, and run on 3 ranks. Each prints what it saw in each case.

#include <mpi.h>
#include <shoal/mpi.h>

#include <array>
#include <cstdio>
#include <cstdlib>

namespace {

int world_rank = -1;

template <class Body>
void show(const char* name, const Body& body) {
  std::string outcome;
  try {
    outcome = body();
  } catch (const shoal::Error& error) {
    outcome = error.message();
  }
  std::printf("%s|%d|%s\n", name, world_rank, outcome.c_str());
  std::fflush(stdout);
}

std::string members_of(shoal::Communicator& comm) {
  std::string members(comm.size(), '?');
  comm.all_gather(std::to_string(world_rank), members);
  return members;
}

std::string join(MPI_Comm mpi, const shoal::GroupOptions& options = {}) {
  shoal::Communicator comm = shoal::from_mpi(mpi, options);
  return members_of(comm);
}

}  // namespace

int main(int argc, char** argv) {
  show("too early", [] { return join(MPI_COMM_WORLD); });
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  show("self", [] { return join(MPI_COMM_SELF); });
  show("null", [] { return join(MPI_COMM_NULL); });

  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, world_rank % 2, -world_rank, &half);
  show("halves", [&] { return join(half); });
  MPI_Comm bridge = MPI_COMM_NULL;
  MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, world_rank == 1 ? 2 : 1, 0, &bridge);
  show("bridge", [&] { return join(bridge); });

  if (world_rank == 1) setenv("SHOAL_SPLIT", "many", 1);
  show("one fails", [] { return join(MPI_COMM_WORLD); });
  unsetenv("SHOAL_SPLIT");

  shoal::Communicator world = shoal::from_mpi(MPI_COMM_WORLD);
  show("absent", [&] {
    shoal::GroupOptions options;
    options.timeout = std::chrono::milliseconds(100);
    return world_rank == 0 ? join(half, options) : "";
  });
  // An all-gather that was given up is still pending, and MPI_Finalize may wait for it.
  world.barrier();
  if (world_rank == 2) {
    std::array<int, 3> lengths{};
    MPI_Request request{};
    MPI_Iallgather(&lengths[2], 1, MPI_INT, lengths.data(), 1, MPI_INT, half, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
  }
  MPI_Barrier(MPI_COMM_WORLD);

  MPI_Finalize();
  show("after MPI", [&] { return members_of(world); });
}
