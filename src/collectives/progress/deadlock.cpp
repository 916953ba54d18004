// A blocked main thread marks its collective as awaited. It also gives notice of its wait to each
// group in which a call that it has not reached is awaited. It is deadlocked if its own group has a
// notice from a rank that it waits for, and that rank's wait is for this process.
//
// No collective ends before all ranks have started it, so such a pair cannot part by itself. Only
// another thread or a signal handler can make the missing call, and they get some time to.

#include "collectives/progress/deadlock.h"

#include <unistd.h>

#include <algorithm>
#include <format>
#include <limits>
#include <map>

#include "collectives/group.h"

namespace shoal {
namespace {

constexpr std::chrono::seconds deadlock_grace{3};

struct Deadlock {
  shm::WaitNotice notice;  // The other rank's.
  std::shared_ptr<Group> other_group;
};

// Where threads are ranks, the main thread speaks for one of them at most.
bool can_deadlock(const Group& group) {
  const shm::Node& node = group.node;
  if (group.is_inherited() || node.has_failed() || node.has_left(node.rank())) return false;
  for (int rank = 0; rank < node.size(); ++rank) {
    if (rank != node.rank() && node.peer(rank)->is_mine()) return false;
  }
  return true;
}

// The last call that this rank makes unless its program goes on. A queued job may make any number.
std::uint64_t reached_in(const Group& group) {
  return group.is_idle() ? group.rounds.calls() : std::numeric_limits<std::uint64_t>::max();
}

shm::WaitNoticeSlot& own_slot(const Group& group) {
  return group.node.segment().member(group.node.rank()).wait_notice;
}

std::vector<shm::WaitNotice> notices_in(const Group& group) {
  std::vector<shm::WaitNotice> notices;
  const auto take = [&](const shm::WaitNoticeSlot& slot) {
    if (const auto notice = slot.read()) notices.push_back(*notice);
  };
  const shm::Node& node = group.node;
  for (int rank = 0; rank < node.size(); ++rank) {
    if (rank != node.rank()) take(node.segment().member(rank).wait_notice);
  }
  std::ranges::for_each(node.segment().common().waits.remote_notices, take);
  return notices;
}

std::string_view text_of(const shm::WaitNotice& notice) {
  return {notice.text.begin(), std::ranges::find(notice.text, '\0')};
}

}  // namespace

class DeadlockWatch::State {
 public:
  explicit State(Group& group) : group_(group) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { withdraw(); }

  // `message` is null in a collective.
  std::vector<Deadlock> look(const Message* message) {
    const std::uint64_t call = message != nullptr ? 0 : group_.rounds.calls();
    const auto now = Clock::now();
    // After a gap, as when a signal handler has run, what was seen before says nothing.
    if (std::exchange(call_, call) != call || now - looked_at_ > shm::WaitNotice::lease) {
      withdraw();
      blocked_at_ = now;
    }
    looked_at_ = now;
    if (now - blocked_at_ < health_check_interval / 2) return {};
    if (!is_main_thread_ || !can_deadlock(group_)) return {};

    text_ = std::format("{} of group \"{}\"",
                        message != nullptr ? message->text : describe_last_call(group_.node),
                        group_.node.group_name());
    group_.node.segment().common().waits.await_call(call);
    std::vector<std::shared_ptr<Group>> groups = Group::all();
    std::erase_if(groups, [](const auto& group) { return !can_deadlock(*group); });
    std::vector<Deadlock> deadlocks = find(message, groups);
    for (const auto& group : groups) {
      // A rank that waits for a message marks no call as awaited, and learns of the deadlock here.
      const bool owes_message = std::ranges::any_of(deadlocks, [&](const Deadlock& deadlock) {
        return deadlock.notice.call == 0 && deadlock.other_group == group;
      });
      if (owes_message ||
          reached_in(*group) < group->node.segment().common().waits.awaited_call()) {
        give_notice(group, message);
      }
    }
    return deadlocks;
  }

  void check(const Message* message) {
    const std::vector<Deadlock> deadlocks = look(message);
    if (deadlocks.empty()) {
      first_seen_.clear();
      return check_interrupt();
    }
    if (const Deadlock* lasting = find_lasting(deadlocks)) return fail(*lasting);
    group_.waiter().handle_deadlock();
  }

  void check_interrupt() const {
    if (UninterruptibleSection::allows_interrupt(start_)) group_.waiter().check_interrupt();
  }

  void withdraw() {
    for (const auto& entry : notified_) {
      const auto group = entry.second.lock();
      if (group && !group->is_inherited()) own_slot(*group).write({});
    }
    notified_.clear();
    first_seen_.clear();
  }

 private:
  // A rank, and one of its waits.
  using WaitKey = std::pair<int, std::uint64_t>;

  // Two messages never count, since programs do receive on one thread and send on another.
  std::vector<Deadlock> find(const Message* message,
                             std::span<const std::shared_ptr<Group>> groups) const {
    std::vector<Deadlock> deadlocks;
    for (const shm::WaitNotice& notice : notices_in(group_)) {
      const bool waits_for_it = message != nullptr
                                    ? notice.rank == message->peer && notice.call != 0
                                    : notice.reached < call_;
      const auto other = std::ranges::find(groups, notice.group_id, &Group::id);
      if (!waits_for_it || other == groups.end()) continue;
      const bool waits_for_me = notice.call == 0 ? notice.peer == (*other)->rank_map.rank()
                                                 : reached_in(**other) < notice.call;
      if (waits_for_me) deadlocks.push_back({notice, *other});
    }
    return deadlocks;
  }

  void give_notice(const std::shared_ptr<Group>& group, const Message* message) {
    shm::WaitNotice notice{looked_at_,
                           static_cast<std::uint64_t>(blocked_at_.time_since_epoch().count()),
                           reached_in(*group),
                           group_.id,
                           call_.value_or(0),
                           message != nullptr ? message->peer : -1,
                           group->rank_map.rank(),
                           {}};
    text_.copy(notice.text.data(), notice.text.size());
    own_slot(*group).write(notice);
    notified_[group->id] = group;
  }

  // The grace is measured between renewals, so a notice that is merely left over fails nothing.
  const Deadlock* find_lasting(std::span<const Deadlock> deadlocks) {
    const auto before = std::exchange(first_seen_, {});
    for (const Deadlock& deadlock : deadlocks) {
      const shm::WaitNotice& notice = deadlock.notice;
      const WaitKey key{notice.rank, notice.wait_id};
      const auto since = before.contains(key) ? before.at(key) : looked_at_;
      if (notice.renewed_at - since >= deadlock_grace) return &deadlock;
      first_seen_[key] = since;
    }
    return nullptr;
  }

  void fail(const Deadlock& deadlock) const {
    const RankMap& ranks = group_.rank_map;
    const Error error(
        ErrorKind::mismatch,
        std::format("ranks are deadlocked, each in a call that the other has not made\n"
                    "  {}: {}\n  {}: {}\n"
                    "Every rank must make the same calls in the same order, also across groups. "
                    "If the ranks have different numbers of batches, even them out.",
                    ranks.name_of(ranks.rank()), text_, ranks.name_of(deadlock.notice.rank),
                    text_of(deadlock.notice)));
    deadlock.other_group->node.report(error);
    group_.node.report(error);
  }

  Group& group_;
  const bool is_main_thread_ = gettid() == getpid();
  const Clock::time_point start_ = Clock::now();
  std::optional<std::uint64_t> call_;  // At the last look. It is 0 for a message.
  std::string text_;
  Clock::time_point blocked_at_;
  Clock::time_point looked_at_;
  std::map<std::uint64_t, std::weak_ptr<Group>> notified_;
  std::map<WaitKey, Clock::time_point> first_seen_;
};

DeadlockWatch::DeadlockWatch(const Communicator& waiting_on) : group_(Group::of(waiting_on)) {}

void DeadlockWatch::EndWait::operator()(State* state) const {
  delete state;
}

DeadlockWatch::State& DeadlockWatch::state() {
  if (!state_) state_.reset(new State(group_));
  return *state_;
}

bool DeadlockWatch::is_deadlocked() {
  return !state().look(nullptr).empty();
}

void DeadlockWatch::check() {
  state().check(nullptr);
}

void DeadlockWatch::check(const Message& message) {
  state().check(&message);
}

void DeadlockWatch::check_interrupt() {
  state().withdraw();
  state().check_interrupt();
}

}  // namespace shoal
