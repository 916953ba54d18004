#include "collectives/rounds.h"

#include <fmt/ranges.h>

#include <bit>
#include <set>

namespace shoal {
namespace {

using Words = std::array<std::uint64_t, std::tuple_size_v<decltype(shm::Post::words)>>;

// The words are atomic only so that a timeout's report may read those of a running peer.
void write(shm::Post& post, const Signature& signature) {
  const auto words = std::bit_cast<Words>(signature);
  for (std::size_t i = 0; i < words.size(); ++i) {
    post.words[i].store(words[i], std::memory_order_relaxed);
  }
}

Signature read(const shm::Post& post) {
  Words words;
  for (std::size_t i = 0; i < words.size(); ++i) {
    words[i] = post.words[i].load(std::memory_order_relaxed);
  }
  return std::bit_cast<Signature>(words);
}

}  // namespace

std::string describe_last_call(const shm::Node& node, int rank) {
  const auto& posts = node.segment().member(rank).posts;
  const Signature last = std::max(read(posts[0]), read(posts[1]),
                                  [](const auto& a, const auto& b) { return a.number < b.number; });
  if (last.number == 0) return "it has made no collective call";
  return fmt::format("the last call it reached is call {}, {}", last.number, describe(last));
}

Rounds::Rounds(shm::Node& node, const Waiter& waiter)
    : node_(node), waiter_(waiter), signatures_(node.size()) {}

std::span<const Signature> Rounds::agree(const Call& call, Supply supply, std::size_t longest,
                                         const std::byte* expected) {
  const int me = node_.rank();
  Signature& mine = signatures_[me] = sign(call, me, label_);
  mine.number = calls() + 1;
  mine.supply = supply;
  mine.longest = longest;
  calls_.store(mine.number, std::memory_order_relaxed);

  ++round_;
  write(post_of(me), mine);
  post_and_wait(expected);
  for (int rank = 0; rank < node_.size(); ++rank) {
    if (rank != me) signatures_[rank] = read(post_of(rank));
  }
  if (!all_agree(signatures_)) explain_mismatch(call);
  return signatures_;
}

void Rounds::next() {
  ++round_;
  post_and_wait(nullptr);
}

void Rounds::post_and_wait(const std::byte* expected) {
  post_of(node_.rank()).round.store(round_, std::memory_order_release);
  int arrived = 0;
  const auto ready = [&] {
    // The line then crosses between the cores beside the post, instead of after it.
    if (expected != nullptr) __builtin_prefetch(expected);
    while (arrived < node_.size() && (arrived == node_.rank() || has_arrived(arrived))) ++arrived;
    return arrived == node_.size();
  };
  // Sleepers are woken by ranks that find the round complete without having slept. There is always
  // one: of the last ranks to post, at least one sees all posts, by the fence in sleep_unless().
  if (waiter_.spin(ready) || !sleep_until(ready)) node_.segment().common().round_bell.ring();
}

// Returns whether it slept.
template <class Ready>
bool Rounds::sleep_until(const Ready& ready) {
  shm::Bell& bell = node_.segment().common().round_bell;
  const auto ready_or_failed = [&] { return ready() || node_.has_failed(); };
  const auto deadline = deadline_after(timeout_);
  PatrolClock clock;
  for (bool slept = false;;) {
    slept |= !bell.sleep_unless(ready_or_failed, patrol_interval);
    if (ready()) return slept;
    const bool patrol = clock.is_due();
    if (patrol) waiter_.check_interrupt();
    // A peer may finish the round and then die or fail, which does not spoil the round.
    if (const auto trouble = find_trouble(patrol, deadline); trouble && !ready()) {
      node_.raise(*trouble);
    }
  }
}

std::optional<Error> Rounds::find_trouble(bool patrol, Clock::time_point deadline) const {
  if (node_.has_failed()) return node_.failure();
  if (auto death = patrol ? node_.find_death() : std::nullopt) return death;

  const auto this_call = [&] {
    return fmt::format("call {} of group \"{}\", {}", calls(), node_.group_name(),
                       describe(signatures_[node_.rank()]));
  };
  const bool late = Clock::now() > deadline;
  std::string stalled;
  for (int rank = 0; rank < node_.size(); ++rank) {
    const bool left = node_.has_left(rank);
    if (has_arrived(rank)) continue;
    if (left) {
      // It may have left because another died.
      if (auto death = node_.find_death()) return death;
      return Error(ErrorKind::peer_lost,
                   fmt::format("{} exited or left before {}; {}", node_.name_of(rank), this_call(),
                               describe_last_call(node_, rank)));
    }
    if (late) {
      stalled += fmt::format("\n  {}: {}", node_.name_of(rank), describe_last_call(node_, rank));
    }
  }
  if (stalled.empty()) return std::nullopt;
  return Error(ErrorKind::timeout, fmt::format("timed out in {}. The timeout is {:g} s. Missing:{}",
                                               this_call(), seconds_in(timeout_), stalled));
}

// Every rank has seen the same signatures, so all come here, and can spend a round on details.
void Rounds::explain_mismatch(const Call& call) {
  constexpr std::size_t most_lines = 4;
  constexpr std::size_t longest_line = 200;
  node_.segment().member(node_.rank()).call.set(describe(call, label_));
  next();

  // Where the counts are at fault, ranks that look alike may be the ones that disagree.
  const bool show_all = static_cast<std::size_t>(node_.size()) <= most_lines;
  std::string lines;
  std::set<std::string> shown;
  for (int rank = 0; rank < node_.size() && shown.size() < most_lines; ++rank) {
    const std::string text = node_.segment().member(rank).call.get();
    if (shown.insert(text).second || show_all) {
      lines += fmt::format("  {}: {:.{}}\n", node_.name_of(rank), text, longest_line);
    }
  }
  node_.raise({ErrorKind::mismatch,
               fmt::format("ranks disagree on call {} of group \"{}\"\n{}"
                           "Every rank must make the same collective calls in the same order.",
                           calls(), node_.group_name(), lines)});
}

}  // namespace shoal
