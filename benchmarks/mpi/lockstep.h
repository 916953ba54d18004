#pragma once

#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>

namespace shoal::bench {

using Clock = std::chrono::steady_clock;

/// Keeps the ranks in step by spinning on shared memory, which favours no contender.
class Lockstep {
 public:
  Lockstep(int rank, int ranks) : rank_(rank) {
    std::size_t bytes = (ranks + 1) * sizeof(Slot);
    void* base = nullptr;
    MPI_Win_allocate_shared(rank == 0 ? static_cast<MPI_Aint>(bytes) : 0, 1, MPI_INFO_NULL,
                            MPI_COMM_WORLD, static_cast<void*>(&base), &window_);
    MPI_Aint size = 0;
    int unit = 0;
    MPI_Win_shared_query(window_, 0, &size, &unit, static_cast<void*>(&base));
    slots_ = {static_cast<Slot*>(std::align(alignof(Slot), ranks * sizeof(Slot), base, bytes)),
              static_cast<std::size_t>(ranks)};
    std::construct_at(&slots_[rank]);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Bcast(&epoch_, sizeof(epoch_), MPI_BYTE, 0, MPI_COMM_WORLD);
  }

  Lockstep(const Lockstep&) = delete;
  Lockstep& operator=(const Lockstep&) = delete;

  // Freeing is collective, so it would hang a rank that is on its way to MPI_Abort.
  ~Lockstep() {
    if (std::uncaught_exceptions() == 0) MPI_Win_free(&window_);
  }

  /// Waits for all ranks, and returns the largest of their values.
  std::uint64_t maximum(std::uint64_t value = 0) {
    // Turns alternate between two words, since a rank can be at most one turn ahead of another.
    // The store is sequentially consistent, so earlier writes have left the core when it is seen.
    ++turn_;
    slots_[rank_].words[turn_ % 2].store(value << 8 | turn_);
    std::uint64_t largest = 0;
    for (const Slot& slot : slots_) {
      std::uint64_t word = 0;
      do {
        word = slot.words[turn_ % 2].load();
      } while (static_cast<std::uint8_t>(word) != turn_);
      largest = std::max(largest, word);
    }
    return largest >> 8;
  }

  /// Returns on all ranks at one agreed time, and gives the time. A barrier alone lets the last
  /// rank to arrive leave a cache miss ahead of the others, which is much of a small call.
  Clock::time_point start_together() {
    const Clock::duration arrival(maximum((Clock::now() - epoch_).count()));
    const Clock::time_point start = epoch_ + arrival + std::chrono::microseconds(2);
    Clock::time_point now;
    do {
      now = Clock::now();
    } while (now < start);
    return now;
  }

 private:
  struct alignas(128) Slot {
    std::array<std::atomic<std::uint64_t>, 2> words{};
  };

  int rank_;
  MPI_Win window_{};
  std::span<Slot> slots_;
  std::uint8_t turn_ = 0;
  Clock::time_point epoch_ = Clock::now();
};

}  // namespace shoal::bench
