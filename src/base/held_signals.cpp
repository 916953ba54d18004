#include "base/held_signals.h"

#include <unistd.h>

#include <array>
#include <atomic>

namespace shoal {
namespace {

// By signal, the process that it came to, or 0: a forked child must not take its parent's signals.
// These publish no other data, and are sequentially consistent for the handover in hold_signal().
std::array<std::atomic<pid_t>, NSIG> came_to;
std::array<std::atomic<bool>, NSIG> is_held;

// Another thread may still be in here when the hold ends. Each side writes one flag and then reads
// the other's, so at least one of them passes the signal on, and take() lets only one.
void hold_signal(int number) {
  came_to[number] = getpid();
  if (!is_held[number] && HeldSignals::take(number)) kill(getpid(), number);
}

}  // namespace

HeldSignals::HeldSignals(std::span<const int> numbers) {
  replaced_.reserve(numbers.size());
  struct sigaction holding{};
  holding.sa_handler = hold_signal;
  holding.sa_flags = SA_RESTART | SA_ONSTACK;
  for (const int number : numbers) {
    if (number < 1 || number >= NSIG || is_held[number].exchange(true)) continue;
    struct sigaction before{};
    is_held[number] = sigaction(number, &holding, &before) == 0;
    if (is_held[number]) replaced_.emplace_back(number, before);
  }
}

HeldSignals::~HeldSignals() {
  for (const auto& [number, before] : replaced_) {
    struct sigaction meanwhile{};
    sigaction(number, &before, &meanwhile);
    // The program has set a handler of its own since.
    if (meanwhile.sa_handler != hold_signal) sigaction(number, &meanwhile, nullptr);
    is_held[number] = false;
    if (take(number)) raise(number);
  }
}

bool HeldSignals::take(int number) {
  const pid_t process = came_to[number].exchange(0);
  return process != 0 && process == getpid();
}

}  // namespace shoal
