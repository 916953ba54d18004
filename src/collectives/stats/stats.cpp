#include "shoal/stats.h"

#include <algorithm>
#include <array>
#include <format>

namespace shoal {
namespace {

using std::chrono::nanoseconds;

// The peers, starting with the one that was waited for longest.
std::vector<int> by_waiting(const Stats& stats) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(stats.peers); ++rank) {
    if (rank != stats.rank) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, std::greater(),
                           [&](int rank) { return stats.peers[rank].waiting; });
  return ranks;
}

std::string text_of_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return std::format("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  return std::format("{:.1f} {}", amount, units.at(unit));
}

std::string text_of_time(nanoseconds time) {
  const double seconds = std::chrono::duration<double>(time).count();
  return seconds < 1 ? std::format("{:.2f} ms", seconds * 1000) : std::format("{:.2f} s", seconds);
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return std::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string verdict_on(const Stats& stats) {
  const auto late = stats.straggler();
  if (!late) return stats.rank ? "No peer stands out." : "No rank stands out.";
  const nanoseconds caused = stats.peers[*late].waiting;
  return std::format("The straggler is rank {}: {} waited {} for it, {:.0f}% of all waiting.",
                     *late, stats.rank ? "this rank" : "the others", text_of_time(caused),
                     100.0 * caused / stats.waiting());
}

}  // namespace

nanoseconds Stats::waiting() const {
  nanoseconds sum{};
  for (const PeerStats& peer : peers) sum += peer.waiting;
  return sum;
}

std::optional<int> Stats::straggler() const {
  const std::vector<int> ranks = by_waiting(*this);
  if (ranks.empty()) return std::nullopt;
  const nanoseconds longest = peers[ranks[0]].waiting;
  // Of an even number, the lower of the middle two.
  const std::size_t median = (ranks.size() + 1) / 2;
  const nanoseconds usual = ranks.size() > 1 ? peers[ranks[median]].waiting : nanoseconds();
  const bool matters = longest >= std::max<nanoseconds>(std::chrono::milliseconds(1), period / 100);
  return matters && longest > 2 * usual ? std::optional(ranks[0]) : std::nullopt;
}

std::string Stats::table() const {
  constexpr std::size_t most_rows = 7;
  std::string text =
      std::format("Group \"{}\", {}, over {}: {} and {} took {}\n", group,
                  rank ? std::format("rank {}", *rank) : "sum of " + counted(peers.size(), "rank"),
                  text_of_time(period), counted(calls, "collective"), counted(messages, "message"),
                  text_of_time(time));
  const auto add_row = [&](const auto&... cells) {
    text += std::format("{:>6}{:>13}{:>15}{:>13}{:>13}\n", cells...);
  };
  add_row("rank", "sent to", "received from", "time with", "waited for");
  const std::vector<int> ranks = by_waiting(*this);
  for (std::size_t row = 0; row < std::min(ranks.size(), most_rows); ++row) {
    const PeerStats& peer = peers[ranks[row]];
    add_row(ranks[row], text_of_bytes(peer.bytes_sent), text_of_bytes(peer.bytes_received),
            text_of_time(peer.time), text_of_time(peer.waiting));
  }
  if (ranks.size() > most_rows) text += std::format("  and {} more\n", ranks.size() - most_rows);
  if (network.messages_sent != 0) {
    text += std::format("Sent between nodes: {} in {}.\n", text_of_bytes(network.bytes_sent),
                        counted(network.messages_sent, "message"));
  }
  return text + verdict_on(*this);
}

}  // namespace shoal
