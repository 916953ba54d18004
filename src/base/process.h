#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace shoal {

// Differs between a process and each of its forked descendants, and costs no system call.
std::uint64_t fork_depth();

// How often this process has forked.
std::uint64_t forks();

// The process's one T. A forked child gets a new one and never touches its parent's, whose locks
// may be held by threads that the child does not have. It is not destroyed at exit, when other
// threads may still be using it.
template <class T>
T& per_process() {
  struct Instance {
    std::uint64_t depth = fork_depth();
    T value;
  };
  static std::atomic<Instance*> current = nullptr;
  Instance* seen = current.load(std::memory_order_acquire);
  if (seen == nullptr || seen->depth != fork_depth()) {
    auto fresh = std::make_unique<Instance>();
    if (current.compare_exchange_strong(seen, fresh.get())) seen = fresh.release();
  }
  return seen->value;
}

// Finds the living T with an id, so that its users in one process share it.
template <class T>
class WeakTable {
 public:
  template <class Make>
  std::shared_ptr<T> find_or(std::uint64_t id, const Make& make) {
    const std::lock_guard lock(mutex_);
    std::erase_if(entries_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<T> value = entries_[id].lock();
    if (!value) entries_[id] = value = make();
    return value;
  }

  // Visits a snapshot, with no lock held.
  template <class Visit>
  void for_each(const Visit& visit) {
    std::unique_lock lock(mutex_);
    const auto entries = entries_;
    lock.unlock();
    for (const auto& entry : entries) {
      if (const auto value = entry.second.lock()) visit(*value);
    }
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<T>> entries_;
};

}  // namespace shoal
