#include "contenders.h"

#include <mpi.h>

namespace shoal::bench {
namespace {

using Call = std::function<void()>;

Call shoal_call(Communicator& comm, const Workload& workload) {
  const Input input = workload.input();
  const Output output = workload.output();
  switch (workload.cell().collective) {
    case Collective::all_reduce:
      return [=, &comm] { comm.all_reduce(output); };
    case Collective::reduce_scatter:
      return [=, &comm] { comm.reduce_scatter(input, output); };
    case Collective::all_gather:
      return [=, &comm] { comm.all_gather(input, output); };
    case Collective::all_to_all:
      return [=, &comm] { comm.all_to_all(input, output); };
    case Collective::broadcast:
      return [=, &comm] { comm.broadcast(output, root); };
  }
  return {};
}

/// Empty for reductions of bfloat16, which MPI can only move.
Call mpi_call(const Workload& workload) {
  const bool is_float = workload.cell().type == DataType::float32;
  MPI_Datatype type = is_float ? MPI_FLOAT : MPI_UINT16_T;
  const void* input = workload.input().data;
  void* output = workload.output().data;
  const auto count = static_cast<int>(workload.cell().count);
  const auto part = static_cast<int>(workload.part());
  switch (workload.cell().collective) {
    case Collective::all_reduce:
      if (!is_float) break;
      return [=] { MPI_Allreduce(MPI_IN_PLACE, output, count, type, MPI_SUM, MPI_COMM_WORLD); };
    case Collective::reduce_scatter:
      if (!is_float) break;
      return [=] { MPI_Reduce_scatter_block(input, output, part, type, MPI_SUM, MPI_COMM_WORLD); };
    case Collective::all_gather:
      return [=] { MPI_Allgather(input, part, type, output, part, type, MPI_COMM_WORLD); };
    case Collective::all_to_all:
      return [=] { MPI_Alltoall(input, part, type, output, part, type, MPI_COMM_WORLD); };
    case Collective::broadcast:
      return [=] { MPI_Bcast(output, count, type, root, MPI_COMM_WORLD); };
  }
  return {};
}

/// The general form with equal counts, which the libraries serve with other algorithms.
Call mpi_general_reduce_scatter(const Workload& workload, int ranks) {
  return [input = workload.input().data, output = workload.output().data,
          counts = std::vector<int>(ranks, static_cast<int>(workload.part()))] {
    MPI_Reduce_scatter(input, output, counts.data(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  };
}

}  // namespace

std::vector<Contender> contenders_for(Communicator& comm, Workload& ordinary, Workload& shared) {
  std::vector<Contender> contenders{{"shoal", &ordinary, shoal_call(comm, ordinary)},
                                    {"shoal+shared", &shared, shoal_call(comm, shared)}};
  const Call mpi = mpi_call(ordinary);
  if (!mpi) return contenders;

  contenders.push_back({"mpi", &ordinary, mpi});
  if (ordinary.cell().collective == Collective::reduce_scatter) {
    contenders.push_back({"mpi", &ordinary, mpi_general_reduce_scatter(ordinary, comm.size())});
  }
  if (ordinary.cell().collective == Collective::broadcast) {
    const auto with_barrier = [mpi] {
      mpi();
      MPI_Barrier(MPI_COMM_WORLD);
    };
    contenders.push_back({"mpi+barrier", &ordinary, with_barrier});
  }
  return contenders;
}

}  // namespace shoal::bench
