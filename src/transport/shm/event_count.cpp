#include "transport/shm/event_count.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace shoal::shm {

// std::atomic::wait has no timeout, and works only within a process.

void EventCount::wake() {
  epoch_.fetch_add(1, std::memory_order_release);
  syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void EventCount::sleep(std::uint32_t epoch, Milliseconds limit) {
  const timespec duration{limit.count() / 1000, limit.count() % 1000 * 1'000'000};
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &duration, nullptr, 0);
}

}  // namespace shoal::shm
