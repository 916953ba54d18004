#include "collectives/stats/meter.h"

#include "base/numbers.h"
#include "collectives/stats/counters.h"

namespace shoal {

Meter::Meter(int rank, int size, bool spans_nodes)
    : rank_(rank),
      shortest_timed_(spans_nodes ? 0 : 64 * kib),
      by_call_(size),
      by_message_(size),
      blocked_(size) {}

void Meter::end(const Start& start) {
  const std::chrono::nanoseconds waited(waited_.get() - start.waited);
  const auto busy = std::max<Clock::duration>(Clock::now() - start.time - waited, {});
  busy_.add(busy);
  if (!start.is_sample) return;
  // A sample that took longer has lost its CPU, and says nothing of the other calls.
  constexpr std::chrono::microseconds longest_likely{50};
  busy_.add((sample_period - 1) * std::min<Clock::duration>(busy, longest_likely));
  until_sample_ = sample_period;
}

void Meter::charge_call(int peer, Clock::duration wait) {
  waited_.add(wait);
  by_call_[peer].waited.add(wait);
}

void Meter::charge_message(int peer, Clock::duration blocked, Clock::duration wait) {
  blocked_[peer].add(blocked);
  by_message_[peer].waited.add(wait);
}

Counters Meter::read(std::uint64_t calls) const {
  Counters counters(by_call_.size());
  counters[Counters::calls] = calls;
  counters[Counters::messages] = messages_.get();
  counters[Counters::call_time] = busy_.get() + waited_.get();
  for (int peer = 0; peer < std::ssize(by_call_); ++peer) {
    const std::uint64_t blocked = blocked_[peer].get();
    counters[Counters::message_time] += blocked;
    if (peer == rank_) continue;
    const Account& call = by_call_[peer];
    const Account& message = by_message_[peer];
    counters.of(peer, Counters::bytes_sent) =
        with_all_.get() + call.sent.get() + message.sent.get();
    counters.of(peer, Counters::bytes_received) =
        with_all_.get() + from_all_.get() + call.received.get() + message.received.get();
    counters.of(peer, Counters::time) = counters[Counters::call_time] + blocked;
    counters.of(peer, Counters::waiting) = call.waited.get() + message.waited.get();
  }
  return counters;
}

}  // namespace shoal
