#include "training/reducer.h"

#include <array>
#include <utility>

#include "base/clock.h"
#include "base/fail.h"
#include "base/numbers.h"

namespace shoal::training {
namespace {

// Backward pauses only while the reduction moves. A peer may be waiting for this rank in some other
// group, and then pausing for good would be a deadlock.
constexpr std::chrono::seconds longest_stall{5};

constexpr std::int32_t no_more_buckets = -1;

std::string_view name_of(Intent::Kind kind) {
  constexpr std::array names{"backward()", "step()", "a checkpoint", "add_param_group()"};
  return names.at(std::to_underlying(kind));
}

}  // namespace

Reducer::Reducer(Exchange& exchange, const Plan& plan, GradientStore& gradients, Pacing pacing,
                 std::function<void()> check_interrupt)
    : exchange_(exchange),
      plan_(plan),
      gradients_(gradients),
      pacing_(pacing),
      check_interrupt_(std::move(check_interrupt)) {}

// Peers may yet need this rank's last pass, so it gets some time to finish.
Reducer::~Reducer() {
  std::unique_lock lock(mutex_);
  close_pass();
  if (!changed_.wait_for(lock, Communicator::default_grace, [&] { return !is_working_; })) {
    exchange_.abort("its optimizer was destroyed during a reduction");
  }
  lock.unlock();
  pool_.stop();
}

void Reducer::deliver(LocalGradient gradient, double factor) {
  std::unique_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (!passes_.empty() && passes_.back().factor != factor) close_pass();
  if (passes_.empty() || passes_.back().has_ended) {
    Pass& opened = passes_.emplace_back();
    opened.edits = std::exchange(edits_, {});
    opened.factor = factor;
    gave_magnitude_ = false;
    opened.given.resize(plan_.parameters().size());
    changed_.notify_all();
    if (!std::exchange(is_working_, true)) pool_.post([this] { work(); });
  }

  Pass& pass = passes_.back();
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
  hold_back(lock);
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
  if (close_pass()) hold_back(lock);
}

void Reducer::drain() {
  std::unique_lock lock(mutex_);
  if (pacing_.drains && !passes_.empty() && passes_.back().has_ended) hold_back(lock, true);
}

void Reducer::hold_back(std::unique_lock<std::mutex>& lock, bool until_idle) {
  is_starved_ = false;
  changed_.notify_all();
  std::uint64_t seen = progress_;
  auto give_up = Clock::now() + longest_stall;
  await_worker(lock, [&] {
    if (const std::uint64_t now = progress_; std::exchange(seen, now) != now) {
      give_up = Clock::now() + longest_stall;
    }
    if (Clock::now() > give_up) stalled_at_ = seen;
    if (stalled_at_ == seen) return true;
    if (until_idle) return !is_working_;
    return waiting_bytes_ <= pacing_.most_waiting_bytes || is_starved_;
  });
}

template <class Ready>
void Reducer::await_worker(std::unique_lock<std::mutex>& lock, const Ready& ready) {
  while (!changed_.wait_for(lock, health_check_interval, [&] { return failure_ || ready(); })) {
    lock.unlock();
    try {
      if (check_interrupt_) check_interrupt_();
    } catch (...) {
      exchange_.abort("it was interrupted");
      throw;
    }
    lock.lock();
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Reducer::edit(int parameter, const GradientEdit& edit) {
  if (edits_.empty()) end_pass();
  edits_.resize(plan_.parameters().size());
  edits_[parameter].then(edit);
}

void Reducer::finish_passes() {
  end_pass();
  std::unique_lock lock(mutex_);
  await_worker(lock, [&] { return !is_working_; });
}

GradientEdit Reducer::await_magnitude(int parameter) {
  finish_passes();
  gave_magnitude_ = true;
  return edits_.empty() ? GradientEdit() : edits_[parameter];
}

std::vector<Intent> Reducer::meet(Intent intent) {
  finish_passes();
  const bool gave_magnitude = std::exchange(gave_magnitude_, false);
  try {
    while (true) {
      std::vector<Intent> intents = share(intent, std::exchange(edits_, {}));
      if (std::ranges::count(intents, Intent::Kind::backward, &Intent::kind) == 0) return intents;
      if (gave_magnitude) refuse_early_norm();
      Pass empty;
      empty.given.resize(plan_.parameters().size());
      empty.has_ended = true;
      reduce_pass(empty);
    }
  } catch (const std::runtime_error&) {  // Not an interrupt, which can be thrown only once.
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
    throw;
  }
}

void Reducer::refuse_early_norm() {
  const std::string text = std::format(
      "rank {} took the gradient's norm after fewer backward calls than another rank makes, so it "
      "got the norm of a part. Give the optimizer max_grad_norm, and read optimizer.grad_norm.",
      exchange_.rank());
  exchange_.abort(text);
  throw Error(ErrorKind::mismatch, text);
}

std::vector<Intent> Reducer::share(Intent intent, std::vector<GradientEdit> edits) {
  intent.gradient_edits = gradients_.hash(edits);
  std::vector<Intent> intents = gather_values(exchange_, intent);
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
  exchange_.abort(reason);
  gradients_.abandon();
}

void Reducer::work() {
  std::unique_lock lock(mutex_);
  while (!passes_.empty() && !failure_) {
    Pass& pass = passes_.front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      share({Intent::Kind::backward}, std::move(pass.edits));
      reduce_pass(pass);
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

void Reducer::reduce_pass(Pass& pass) {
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
  for (int bucket = 0; bucket < std::ssize(plan_.buckets()); ++bucket) {
    if (flags[parameters + bucket] != 0)
      reduce_batch(bucket, take(pass, bucket, true), pass.factor);
  }
  gradients_.conclude(flags);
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
