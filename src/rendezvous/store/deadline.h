#pragma once

#include <poll.h>

#include <functional>
#include <span>

#include "base/clock.h"

namespace shoal::launch {

// How long to wait, and who may end the wait early.
class Deadline {
 public:
  Deadline(Milliseconds timeout, std::function<void()> check_interrupt)
      : timeout_(timeout), check_interrupt_(std::move(check_interrupt)) {}

  // The same again, or as much as `timeout`, from now.
  [[nodiscard]] Deadline renewed() const { return renewed(timeout_); }
  [[nodiscard]] Deadline renewed(Milliseconds timeout) const { return {timeout, check_interrupt_}; }

  [[nodiscard]] double seconds() const { return seconds_in(timeout_); }
  [[nodiscard]] Milliseconds left() const {
    return std::max(Milliseconds(0), std::chrono::ceil<Milliseconds>(end_ - Clock::now()));
  }
  [[nodiscard]] bool is_over() const { return left() == Milliseconds(0); }

  // Whether one of the events came in time. With none to watch, this sleeps.
  bool await(std::span<pollfd> watched) const {
    do {
      const auto nap = static_cast<int>(std::min(left(), health_check_interval).count());
      if (poll(watched.data(), watched.size(), nap) > 0) return true;
      if (check_interrupt_) check_interrupt_();
    } while (!is_over());
    return false;
  }

  [[nodiscard]] bool await(int descriptor, short events) const {
    pollfd watched{descriptor, events, 0};
    return await({&watched, 1});
  }

 private:
  Milliseconds timeout_;
  Clock::time_point end_ = deadline_after(timeout_);
  std::function<void()> check_interrupt_;
};

// A wait this long is explained on stderr, once.
inline constexpr Milliseconds notice_after{15'000};

}  // namespace shoal::launch
