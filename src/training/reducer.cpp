#include "training/reducer.h"

#include <array>
#include <utility>

#include "base/clock.h"
#include "base/fail.h"
#include "base/numbers.h"
#include "collectives/api.h"

namespace shoal::training {
namespace {

// Backward pauses only while the reduction moves. A peer may be waiting for this rank in some other
// group, and then pausing for good would be a deadlock.
constexpr std::chrono::seconds longest_stall{5};

constexpr std::int32_t no_more_buckets = -1;

std::string_view name_of(Intent::Kind kind) {
  constexpr std::array names{
      "backward()",           "step()",          "a checkpoint", "add_param_group()",
      "an edit of its state", "sharing buffers", "a norm"};
  return names.at(std::to_underlying(kind));
}

bool are_all(std::span<const Intent> intents, Intent::Kind kind) {
  return std::ranges::count(intents, kind, &Intent::kind) == std::ssize(intents);
}

}  // namespace

Reducer::Reducer(const Groups& groups, const Plan& plan, GradientStore& gradients, Pacing pacing,
                 std::function<void()> check_interrupt)
    : exchange_(*groups.data),
      meeting_place_(groups.meeting_place()),
      plan_(plan),
      gradients_(gradients),
      pacing_(pacing),
      check_interrupt_(std::move(check_interrupt)) {}

// Peers may yet need this rank's last pass, so it gets some time to finish.
Reducer::~Reducer() {
  std::unique_lock lock(mutex_);
  close_pass();
  pause_ = {Pause::Place::for_good, pause_.number + 1};
  changed_.notify_all();
  if (!changed_.wait_for(lock, Communicator::default_grace, [&] { return !is_working_; })) {
    abort("its optimizer was destroyed during a reduction");
  }
  lock.unlock();
  pool_.stop();
}

// Needs the lock.
Reducer::Pass& Reducer::open_pass(double factor) {
  if (failure_) std::rethrow_exception(failure_);
  if (!passes_.empty() && passes_.back().factor != factor) close_pass();
  if (passes_.empty() || passes_.back().has_ended) {
    Pass& opened = passes_.emplace_back();
    opened.edits = std::exchange(edits_, {});
    opened.factor = factor;
    opened.forgets_rounding = std::exchange(must_forget_rounding_, false);
    was_read_ = false;
    opened.given.resize(plan_.parameters().size());
    start_working();
  }
  return passes_.back();
}

void Reducer::deliver_nothing() {
  const std::lock_guard lock(mutex_);
  open_pass(1);
}

void Reducer::deliver(LocalGradient gradient, double factor) {
  std::unique_lock lock(mutex_);
  Pass& pass = open_pass(factor);
  pass.given[gradient.parameter] = 1;
  const int bucket = plan_.parameters()[gradient.parameter].bucket;
  const std::vector<int>& members = plan_.buckets()[bucket].members;
  Batch& batch = pass.filling[bucket];
  batch.bucket = bucket;
  batch.has_member.resize(members.size());
  auto has =
      batch.has_member[std::ranges::lower_bound(members, gradient.parameter) - members.begin()];
  if (!has) ++batch.members;
  has = true;
  batch.bytes += gradient.values.bytes();
  batch.gradients.push_back(std::move(gradient));
  if (batch.members < members.size()) return;

  waiting_bytes_ += batch.bytes;
  pass.full.push_back(std::move(pass.filling.extract(bucket).mapped()));
  if (!pacing_.is_lockstep) return hold_back(lock);
  if (passes_.size() > 1) return;
  pause(lock, Pause::Place::bucket, GiveUp::on_stall,
        [&] { return pass.is_postponed || pass.full.empty(); });
}

// Returns whether a pass was open. Needs the lock.
bool Reducer::close_pass() {
  if (passes_.empty() || std::exchange(passes_.back().has_ended, true)) return false;
  for (auto& [bucket, batch] : passes_.back().filling) waiting_bytes_ += batch.bytes;
  changed_.notify_all();
  return true;
}

void Reducer::end_pass() {
  std::unique_lock lock(mutex_);
  if (close_pass() && !pacing_.is_lockstep) hold_back(lock);
}

void Reducer::drain() {
  std::unique_lock lock(mutex_);
  if (!pacing_.is_lockstep || passes_.empty() || !passes_.back().has_ended) return;
  pause(lock, Pause::Place::end_of_backward, GiveUp::on_stall, [&] { return !is_working_; });
}

void Reducer::hold_back(std::unique_lock<std::mutex>& lock) {
  is_starved_ = false;
  pause(lock, Pause::Place::bucket, GiveUp::on_stall,
        [&] { return waiting_bytes_ <= pacing_.most_waiting_bytes || is_starved_; });
}

// Returns whether it became `ready`.
template <class Ready>
bool Reducer::pause(std::unique_lock<std::mutex>& lock, Pause::Place place, GiveUp give_up,
                    const Ready& ready) {
  pause_ = {place, pause_.number + 1};
  changed_.notify_all();
  std::optional<DeadlockWatch> watch;
  if (const Communicator* comm = meeting_place_.communicator()) watch.emplace(*comm);
  bool is_deadlocked = false;
  std::uint64_t seen = progress_;
  auto stalls_at = Clock::now() + longest_stall;
  const auto is_over = [&] {
    if (failure_ || pause_.is_pinned) return static_cast<bool>(failure_);
    if (ready() || pause_.is_dismissed || is_deadlocked) return true;
    if (give_up != GiveUp::on_stall) return false;
    if (const std::uint64_t now = progress_; std::exchange(seen, now) != now) {
      stalls_at = Clock::now() + longest_stall;
    }
    if (Clock::now() > stalls_at) stalled_at_ = seen;
    return stalled_at_ == seen || (place == Pause::Place::bucket && deadlocked_at_ == seen);
  };
  while (!changed_.wait_for(lock, health_check_interval, is_over)) {
    lock.unlock();
    try {
      if (watch && give_up == GiveUp::never) {
        watch->check();
      } else if (watch) {
        watch->check_interrupt();
        is_deadlocked = watch->is_deadlocked();
      } else if (check_interrupt_) {
        check_interrupt_();
      }
    } catch (...) {
      abort("it was interrupted");
      lock.lock();
      pause_.place = Pause::Place::none;
      throw;
    }
    lock.lock();
  }
  pause_.place = Pause::Place::none;
  if (failure_) std::rethrow_exception(failure_);
  if (is_deadlocked) deadlocked_at_ = progress_;
  return ready();
}

void Reducer::edit(int parameter, const GradientEdit& edit) {
  if (edits_.empty()) end_pass();
  edits_.resize(plan_.parameters().size());
  edits_[parameter].then(edit);
}

bool Reducer::finish_passes(GiveUp give_up) {
  end_pass();
  std::unique_lock lock(mutex_);
  const auto place = give_up == GiveUp::never ? Pause::Place::for_good : Pause::Place::read;
  return pause(lock, place, give_up, [&] { return std::ranges::all_of(passes_, &Pass::is_probe); });
}

// Also for a probe that this rank has given up, which the others' next call ends.
bool Reducer::await_idle(GiveUp give_up) {
  if (!finish_passes(give_up)) return false;
  std::unique_lock lock(mutex_);
  return pause(lock, Pause::Place::read, give_up, [&] { return !is_working_; });
}

Reducer::Presence Reducer::probe_peers(GiveUp give_up) {
  const bool is_idle = await_idle(give_up);
  std::unique_lock lock(mutex_);
  presence_.reset();
  if (is_idle) {
    Pass& probe = passes_.emplace_back();
    probe.is_probe = probe.has_ended = true;
    start_working();
    pause(lock, Pause::Place::probe, give_up, [&] { return !is_working_; });
  }
  const bool is_deadlocked = deadlocked_at_ == progress_;
  return presence_.value_or(is_deadlocked ? Presence::some_elsewhere : Presence::some_late);
}

void Reducer::run_probe() {
  while (true) {
    const auto intents = gather_values(meeting_place_, Intent{Intent::Kind::probe});
    ++progress_;
    std::unique_lock lock(mutex_);
    if (!are_all(intents, Intent::Kind::probe)) {
      presence_ = Presence::some_elsewhere;
      return;
    }
    if (pin_pause(lock, pause_.place == Pause::Place::probe ? 0 : -1)) {
      presence_ = Presence::all;
      pause_.is_pinned = false;
      return;
    }
    if (pause_.place != Pause::Place::probe) return;
  }
}

GradientEdit Reducer::await_gradient(int parameter) {
  finish_passes();
  was_read_ = true;
  return pending_edit(parameter);
}

std::vector<Intent> Reducer::meet(Intent intent) {
  await_idle(GiveUp::never);
  const bool was_read = std::exchange(was_read_, false);
  try {
    while (true) {
      std::vector<Intent> intents = share(intent, std::exchange(edits_, {}));
      if (!std::ranges::contains(intents, Intent::Kind::backward, &Intent::kind)) return intents;
      if (was_read) refuse_early_read();
      Pass empty;
      empty.given.resize(plan_.parameters().size());
      empty.has_ended = true;
      empty.forgets_rounding = std::exchange(must_forget_rounding_, false);
      pause_.place = Pause::Place::for_good;  // There is no other thread now.
      reduce_pass(empty);
      pause_.place = Pause::Place::none;
    }
  } catch (const std::runtime_error&) {  // Not an interrupt, which can be thrown only once.
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
    throw;
  }
}

bool Reducer::meet_to_share_buffers() {
  await_idle(GiveUp::never);
  const Intent intent{Intent::Kind::share_buffers};
  return are_all(gather_values(meeting_place_, intent), intent.kind);
}

void Reducer::refuse_early_read() {
  const std::string text = std::format(
      "rank {} read the gradient or its norm after fewer backward calls than another rank makes, "
      "so "
      "it got a part. Give the optimizer max_grad_norm, and read optimizer.grad_norm.",
      exchange_.rank());
  abort(text);
  throw Error(ErrorKind::mismatch, text);
}

std::vector<Intent> Reducer::share(Intent intent, std::vector<GradientEdit> edits) {
  intent.gradient_edits = gradients_.hash(edits);
  std::vector<Intent> intents;
  do {
    intents = gather_values(meeting_place_, intent);
  } while (std::ranges::max(intents, {}, &Intent::kind).kind >= Intent::Kind::share_buffers);
  const bool has_backward = std::ranges::count(intents, Intent::Kind::backward, &Intent::kind) != 0;
  for (std::size_t rank = 1; rank < intents.size(); ++rank) {
    if (!has_backward && intents[rank].kind != intents[0].kind) {
      fail(ErrorKind::mismatch,
           "the optimizer is at {} on rank 0, but at {} on rank {}. Every rank must make these "
           "calls.",
           name_of(intents[0].kind), name_of(intents[rank].kind), rank);
    }
    if (intents[rank].gradient_edits != intents[0].gradient_edits) {
      fail(ErrorKind::mismatch,
           "before {} on rank 0 and {} on rank {}, the two cleared or scaled their gradients "
           "differently. The ranks hold parts of one gradient, so all must call zero_grad() and "
           "clip alike, after the same backward calls.",
           name_of(intents[0].kind), name_of(intents[rank].kind), rank);
    }
  }
  gradients_.apply(edits);
  return intents;
}

void Reducer::abort(const std::string& reason) {
  meeting_place_.abort(reason);
  exchange_.abort(reason);
  gradients_.abandon();
}

// Needs the lock.
void Reducer::start_working() {
  changed_.notify_all();
  if (!std::exchange(is_working_, true)) pool_.post([this] { work(); });
}

void Reducer::work() {
  std::unique_lock lock(mutex_);
  while (!passes_.empty() && !failure_) {
    Pass& pass = passes_.front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      if (pass.is_probe) {
        run_probe();
      } else {
        share({Intent::Kind::backward}, std::move(pass.edits));
        reduce_pass(pass);
      }
    } catch (const Error& error) {
      // All ranks find a mismatch for themselves.
      if (error.kind() != ErrorKind::mismatch) abort(error.message());
      failure = std::current_exception();
    } catch (const std::exception& error) {
      abort(error.what());
      failure = std::current_exception();
    }
    lock.lock();
    failure_ = failure;
    if (!failure) passes_.pop_front();
  }
  is_working_ = false;
  changed_.notify_all();
}

template <class Ready>
void Reducer::await_backward(std::unique_lock<std::mutex>& lock, const Ready& ready) {
  while (!ready()) {
    is_starved_ = true;
    changed_.notify_all();
    changed_.wait(lock);
  }
  is_starved_ = false;
}

void Reducer::follow_rank_0(Pass& pass) {
  while (true) {
    std::array next{no_more_buckets};
    {
      // The others too, or the time of their own backward would count as waiting for rank 0.
      std::unique_lock lock(mutex_);
      await_backward(lock, [&] { return pass.has_ended || !pass.full.empty(); });
      if (!pass.full.empty()) next[0] = pass.full.front().bucket;
    }
    exchange_.broadcast(next);
    if (next[0] == no_more_buckets) break;
    reduce_batch(next[0], take(pass, next[0], false), pass.factor);
  }
}

// Reduces buckets for as long as all ranks fill them in one order.
void Reducer::keep_lockstep(Pass& pass) {
  std::unique_lock lock(mutex_);
  while (true) {
    await_backward(lock, [&] { return pass.has_ended || !pass.full.empty(); });
    const bool is_at_bucket = pause_.place == Pause::Place::bucket && pass.full.size() == 1;
    const int bucket = is_at_bucket ? pass.full.front().bucket : no_more_buckets;
    if (!pin_pause(lock, bucket)) break;
    lock.unlock();
    reduce_batch(bucket, take(pass, bucket, false), pass.factor);
    unpin_pause();
    lock.lock();
  }
  pass.is_postponed = true;
  changed_.notify_all();
}

// Programs that are paused at different places go on, if they can, until all must wait.
void Reducer::await_common_pause() {
  using enum Pause::Place;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return pause_.place > bucket && !pause_.is_dismissed; });
    const Pause seen = pause_;
    const auto passes = seen.place == for_good ? 0 : std::ssize(passes_);
    if (pin_pause(lock, passes << 8 | std::to_underlying(seen.place))) return;
    pause_.is_dismissed = pause_.number == seen.number && seen.place != for_good;
    changed_.notify_all();
  }
}

// Keeps every rank's program in its present pause, if all have the same `position` from 0 up.
bool Reducer::pin_pause(std::unique_lock<std::mutex>& lock, std::int64_t position) {
  const std::uint64_t number = pause_.number;
  lock.unlock();
  const std::vector<std::int64_t> positions = gather_values(meeting_place_, position);
  lock.lock();
  if (position < 0 || std::ranges::count(positions, position) != std::ssize(positions))
    return false;
  // A program may have given up while the last rank was on its way.
  pause_.is_pinned = pause_.number == number && pause_.place != Pause::Place::none;
  std::array<std::uint8_t, 1> all_pinned{pause_.is_pinned};
  lock.unlock();
  meeting_place_.all_reduce(all_pinned, ReduceOp::min);
  lock.lock();
  return pause_.is_pinned = all_pinned[0] != 0;
}

void Reducer::unpin_pause() {
  const std::lock_guard lock(mutex_);
  pause_.is_pinned = false;
  changed_.notify_all();
}

void Reducer::reduce_pass(Pass& pass) {
  if (pass.forgets_rounding) gradients_.forget_rounding();
  pacing_.is_lockstep ? keep_lockstep(pass) : follow_rank_0(pass);

  // One flag for each parameter, then one for each bucket.
  std::unique_lock lock(mutex_);
  await_backward(lock, [&] { return pass.has_ended; });
  lock.unlock();
  const std::size_t parameters = pass.given.size();
  std::vector<std::uint8_t> flags = pass.given;
  flags.resize(parameters + plan_.buckets().size());
  for (const Batch& batch : pass.full) flags[parameters + batch.bucket] = 1;
  for (const auto& [bucket, batch] : pass.filling) flags[parameters + bucket] = 1;
  exchange_.all_reduce(flags, ReduceOp::max);
  if (pacing_.is_lockstep) await_common_pause();
  for (int bucket = 0; bucket < std::ssize(plan_.buckets()); ++bucket) {
    if (flags[parameters + bucket] != 0)
      reduce_batch(bucket, take(pass, bucket, true), pass.factor);
  }
  gradients_.conclude(flags);
  unpin_pause();
}

// The bucket's first full batch, or else what it has when the pass ends. With `all`, everything.
Reducer::Batch Reducer::take(Pass& pass, int bucket, bool all) {
  const auto find_full = [&] { return std::ranges::find(pass.full, bucket, &Batch::bucket); };
  std::unique_lock lock(mutex_);
  await_backward(lock, [&] { return pass.has_ended || find_full() != pass.full.end(); });
  Batch taken;
  const auto add = [&](Batch& batch) {
    std::ranges::move(batch.gradients, std::back_inserter(taken.gradients));
    taken.bytes += batch.bytes;
  };
  for (auto full = find_full(); full != pass.full.end(); full = find_full()) {
    add(*full);
    pass.full.erase(full);
    if (!all) return taken;
  }
  if (auto rest = pass.filling.extract(bucket)) add(rest.mapped());
  return taken;
}

void Reducer::reduce_batch(int bucket, Batch batch, double factor) {
  gradients_.reduce(bucket, batch.gradients, factor, [&] { ++progress_; });
  batch.gradients.clear();
  const std::lock_guard lock(mutex_);
  waiting_bytes_ -= batch.bytes;
  changed_.notify_all();
}

}  // namespace shoal::training
