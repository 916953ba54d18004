#pragma once

#include <csignal>
#include <span>
#include <utility>
#include <vector>

namespace shoal {

// Keeps signals from their handlers while it lives, and then raises those that came. A signal mask
// cannot do that, since the kernel would give the signal to another thread. One thread may use it.
class HeldSignals {
 public:
  // Signals that an outer HeldSignals has are left to it.
  explicit HeldSignals(std::span<const int> numbers);
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

  // Whether the signal has come and is being held. If so, it is now the caller's to handle.
  static bool take(int number);

 private:
  std::vector<std::pair<int, struct sigaction>> replaced_;
};

}  // namespace shoal
