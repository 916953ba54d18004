#include "optim/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <malloc.h>

#include <cstdlib>

#include "base/api.h"
#include "host/api.h"

namespace shoal::torch_binding {
namespace {

std::atomic<bool> keeps_none = false;

// A forked child starts with a cache that keeps nothing.
host::BlockCache& cache() {
  return per_process<host::BlockCache>();
}

// Small tensors, the profiler's accounts and errors stay as they are with torch's own allocator.
struct KeepingAllocator final : c10::Allocator {
  static void release(void* data) {
    if (data == nullptr) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    cache().release(data);
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = bytes >= host::BlockCache::smallest_block ? cache().reuse(bytes) : nullptr;
    if (data == nullptr) data = c10::alloc_cpu(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

// Elsewhere torch is built on mimalloc, which keeps freed memory by itself.
void keep_freed_memory(std::size_t bytes) {
  keeps_none = bytes == 0;
#ifdef __x86_64__
  cache().set_limit(bytes);
  static auto* const allocator = new KeepingAllocator;  // Tensors may outlive static objects.
  if (bytes != 0) c10::SetCPUAllocator(allocator);
#endif
}

void release_freed_memory() {
  cache().clear();
  malloc_trim(0);
}

void release_unwanted_memory() {
  if (keeps_none) release_freed_memory();
}

}  // namespace shoal::torch_binding
