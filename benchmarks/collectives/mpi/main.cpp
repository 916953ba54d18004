// Times Shoal against the MPI library that this program was built with, in the same processes.
//
//     mpiexec -n 2 against_mpich SCRATCH_FOLDER SECONDS [COLLECTIVE DTYPE COUNT]...
//
// Prints a line of JSON for each cell and contender. `make bench` runs it and makes the tables.

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <format>
#include <map>
#include <print>
#include <stdexcept>
#include <string>
#include <vector>

#include "contenders.h"
#include "lockstep.h"
#include "shoal/mpi.h"
#include "shoal/shoal.h"
#include "workload.h"

namespace shoal::bench {
namespace {

using Seconds = std::chrono::duration<double>;

// Contenders take turns, a block of calls each, so that all of them meet the same noise.
constexpr int rounds = 10;

struct Record {
  std::vector<std::uint64_t> nanoseconds;
  bool correct = true;
};

Cell parse_cell(const std::string& collective, const std::string& type, const std::string& count) {
  const std::map<std::string, Collective> collectives{
      {"all_reduce", Collective::all_reduce},
      {"reduce_scatter", Collective::reduce_scatter},
      {"all_gather", Collective::all_gather},
      {"all_to_all", Collective::all_to_all},
      {"broadcast", Collective::broadcast},
      {"reduce", Collective::reduce},
      {"gather", Collective::gather},
      {"scatter", Collective::scatter},
      {"async_all_reduce", Collective::async_all_reduce},
      {"send", Collective::send},
      {"exchange", Collective::exchange},
  };
  using enum DataType;
  for (const DataType known : {float32, float64, bfloat16, int8, uint8, int16, int32, int64}) {
    if (name_of(known) != type || !collectives.contains(collective)) continue;
    // MPI's counts are ints.
    return {collectives.at(collective), known, static_cast<std::size_t>(std::stoi(count))};
  }
  throw std::invalid_argument(std::format("cannot measure {} of {}", collective, type));
}

/// Adds the slowest rank's time for each of one or more calls, and checks the last one's result.
void time_block(const Contender& contender, Lockstep& lockstep, Seconds length, Record& record) {
  const auto deadline = Clock::now() + length;
  Clock::time_point end;
  do {
    contender.workload->write_input();
    lockstep.maximum();  // Drains the writes, which could make a rank miss the start.
    const auto start = lockstep.start_together();
    contender.call();
    end = Clock::now();
    record.nanoseconds.push_back(lockstep.maximum(std::chrono::nanoseconds(end - start).count()));
  } while (lockstep.maximum(end > deadline) == 0);
  if (lockstep.maximum(!contender.workload->output_is_correct()) != 0) record.correct = false;
}

std::vector<Record> measure(const std::vector<Contender>& contenders, Lockstep& lockstep,
                            Seconds length) {
  std::vector<Record> records(contenders.size());
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      time_block(contenders[i], lockstep, length / rounds, records[i]);
      if (round == 0) records[i].nanoseconds.clear();  // A warm-up.
    }
  }
  return records;
}

void print(std::size_t cell, const Contender& contender, Record record) {
  std::vector<std::uint64_t>& times = record.nanoseconds;
  std::sort(times.begin(), times.end());
  std::print(R"({{"cell": {}, "contender": "{}", "microseconds": {}, "calls": {}, "correct": {}}})"
             "\n",
             cell, contender.name, static_cast<double>(times[times.size() / 2]) / 1000,
             times.size(), record.correct);
}

void run(const std::vector<std::string>& arguments) {
  if (arguments.size() % 3 != 2) {
    throw std::invalid_argument("expected SCRATCH_FOLDER SECONDS [COLLECTIVE DTYPE COUNT]...");
  }
  Communicator comm = from_mpi(MPI_COMM_WORLD);
  const int rank = comm.rank();
  const int ranks = comm.size();
  Lockstep lockstep(arguments[0] + "/lockstep", rank, ranks);
  const Seconds length(std::stod(arguments[1]));

  for (std::size_t index = 0; index < arguments.size() / 3; ++index) {
    const std::string* words = &arguments[2 + 3 * index];
    const Cell cell = parse_cell(words[0], words[1], words[2]);
    Workload ordinary(cell, Memory::ordinary, rank, ranks);
    Workload shared(cell, Memory::shared, rank, ranks);
    const std::vector<Contender> contenders = contenders_for(comm, ordinary, shared);
    const std::vector<Record> records = measure(contenders, lockstep, length);
    for (std::size_t i = 0; rank == 0 && i < contenders.size(); ++i) {
      print(index, contenders[i], records[i]);
    }
  }
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    shoal::bench::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::print(stderr, "{}\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
