#include "base/process.h"

#include <pthread.h>

namespace shoal {
namespace {

// Written only in a child, while it has a single thread.
std::uint64_t depth = 0;

std::atomic<std::uint64_t> fork_count = 0;

[[maybe_unused]] const int registered =
    pthread_atfork([] { ++fork_count; }, nullptr, [] { ++depth; });

}  // namespace

std::uint64_t forks() {
  return fork_count;
}

std::uint64_t fork_depth() {
  return depth;
}

}  // namespace shoal
