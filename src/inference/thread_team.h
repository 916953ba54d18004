#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "base/numbers.h"

namespace shoal::inference {

// Calls `body(index, count)` on `count` threads at once, with index 0 on the caller's, and returns
// when all have. The threads are the program's, so that no second pool competes with its own.
using Launcher = std::function<void(const std::function<void(int index, int count)>& body)>;

struct Range {
  std::size_t first;
  std::size_t last;

  [[nodiscard]] std::size_t size() const { return last - first; }
};

// Part `index` of `count` nearly equal parts of `total`, which start at multiples of `unit`.
Range part_of(std::size_t total, std::size_t unit, std::size_t index, std::size_t count);

// Threads that take a hundred short tasks a token from their leader, without a system call.
class ThreadTeam {
 public:
  // Runs `lead` on the caller's thread, which may throw.
  static void assemble(const Launcher& launch, const std::function<void(ThreadTeam&)>& lead);

  [[nodiscard]] std::size_t size() const { return size_; }

  // Calls `task(member)` on every member, and waits for all. It must not throw.
  template <class Task>
  void run(const Task& task) {
    if (size_ == 1) return task(0);
    post([](const void* it, std::size_t member) { (*static_cast<const Task*>(it))(member); },
         &task);
    task(0);
    wait_for_members();
  }

  // Calls `task(token)` for each. A few cost less than a hand-over, so the leader keeps them.
  template <class Task>
  void for_tokens(std::size_t tokens, const Task& task) {
    const auto some = [&](Range range) {
      for (std::size_t token = range.first; token < range.last; ++token) task(token);
    };
    if (tokens < 4) return some({0, tokens});
    run([&](std::size_t member) { some(part_of(tokens, 1, member, size_)); });
  }

 private:
  using Call = void (*)(const void* task, std::size_t member);

  void post(Call call, const void* task);
  void wait_for_members() const;
  void serve(std::size_t member);

  // Storing `posted_` publishes the task, and adding to `finished_` the results.
  alignas(cache_line) std::atomic<std::uint32_t> posted_ = 0;
  Call call_ = nullptr;
  const void* task_ = nullptr;
  std::size_t size_ = 1;
  alignas(cache_line) std::atomic<std::size_t> finished_ = 0;
};

}  // namespace shoal::inference
