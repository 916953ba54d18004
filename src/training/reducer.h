#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>

#include "base/numbers.h"
#include "collectives/progress/thread_pool.h"
#include "training/gradient_store.h"
#include "training/groups.h"

namespace shoal::training {

// What a rank is about to do, with the facts that the others need to do it too.
struct Intent {
  enum class Kind : std::int32_t {
    backward,
    step,
    checkpoint,
    add_parameters,
    edit_state,
    // These two pass unanswered if some rank does anything else.
    share_buffers,
    probe
  };

  Kind kind;
  std::int32_t rebound_parameter = -1;
  std::uint64_t gradient_edits = 0;  // A hash.
  std::uint64_t settings = 0;        // A hash.
  std::uint32_t has_weight_edits = 0;
  std::uint32_t has_forked = 0;
};

// When backward pauses for the reduction.
struct Pacing {
  std::size_t most_waiting_bytes = 16 * mib;
  // For a vendor's library, whose calls must be in one order with the program's own on all ranks.
  // Reducing then only queues calls, and only while every rank's program is paused at one place.
  bool is_lockstep = false;
};

// Reduces gradients on a thread of its own while backward goes on.
//
// A pass is one backward call's gradients. Rank 0 announces each bucket as it fills, and the others
// follow that order: their early gradients wait, and those still missing when their own pass ends
// count as zero. Whatever is left after that, on any rank, is reduced last. Which gradients go into
// which reduction is settled by their order of arrival alone, so timing never changes a sum.
//
// A rank that has fewer passes than the others joins theirs with zeros from meet().
class Reducer {
 public:
  Reducer(const Groups& groups, const Plan& plan, GradientStore& gradients, Pacing pacing,
          std::function<void()> check_interrupt);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer();

  // One thread at a time may make the calls below.

  // Adds a gradient to the open pass, or opens one. `factor` holds for the whole pass.
  void deliver(LocalGradient gradient, double factor);
  // Opens a pass for a backward call that has no gradient here, but may have on other ranks.
  void deliver_nothing();
  void end_pass();
  // Pauses until the passes that have ended are reduced. Other reducers' must have ended too.
  void drain();

  // Ends the open pass, since the edit comes after it.
  void edit(int parameter, const GradientEdit& edit);

  // The next reduction carries over nothing from the rounding of earlier ones.
  void forget_rounding() { must_forget_rounding_ = true; }

  // When a wait for the other ranks ends without them.
  enum class GiveUp : std::uint8_t { never, on_deadlock, on_stall };
  // Returns whether this rank's passes have been reduced.
  bool finish_passes(GiveUp give_up = GiveUp::never);
  // Finds out whether every rank has come to make this call. If not, it leaves no trace.
  enum class Presence : std::uint8_t { all, some_elsewhere, some_late };
  Presence probe_peers(GiveUp give_up);
  // For a caller that reads a gradient: finishes the passes, and returns the edit that is still to
  // be applied. The next meet() throws if it shows that only a part was read.
  GradientEdit await_gradient(int parameter);
  [[nodiscard]] GradientEdit pending_edit(int parameter) const {
    return edits_.empty() ? GradientEdit() : edits_[parameter];
  }

  // Returns every rank's intent once all have the same kind and no reduction is left. Until the
  // next delivery, the groups and the gradients are then the caller's to use.
  std::vector<Intent> meet(Intent intent);
  // As a meet() between backward calls, but returns false if some rank does anything else next.
  bool meet_to_share_buffers();

 private:
  // Gradients that are reduced together.
  struct Batch {
    int bucket = 0;
    std::vector<LocalGradient> gradients;
    std::vector<bool> has_member;
    std::size_t members = 0;
    std::size_t bytes = 0;
  };

  struct Pass {
    std::vector<GradientEdit> edits;
    double factor = 1;
    std::map<int, Batch> filling;  // By bucket.
    std::list<Batch> full;         // In the order they filled.
    std::vector<std::uint8_t> given;
    bool has_ended = false;
    bool forgets_rounding = false;
    bool is_probe = false;      // It has no gradients, and only keeps its place in the order.
    bool is_postponed = false;  // In lockstep: the ranks' orders differ, so the rest comes last.
  };

  // Where the program waits for the reduction.
  struct Pause {
    enum class Place : std::uint8_t { none, bucket, end_of_backward, read, probe, for_good };

    Place place = Place::none;
    std::uint64_t number = 0;
    bool is_pinned = false;  // Calls are being queued, so it must last.
    bool is_dismissed = false;
  };

  [[noreturn]] void refuse_early_read();
  void abort(const std::string& reason);
  void start_working();
  void work();
  bool await_idle(GiveUp give_up);
  void run_probe();
  std::vector<Intent> share(Intent intent, std::vector<GradientEdit> edits);
  void reduce_pass(Pass& pass);
  void follow_rank_0(Pass& pass);
  void keep_lockstep(Pass& pass);
  void await_common_pause();
  bool pin_pause(std::unique_lock<std::mutex>& lock, std::int64_t position);
  void unpin_pause();
  Batch take(Pass& pass, int bucket, bool all);
  void reduce_batch(int bucket, Batch batch, double factor);
  template <class Ready>
  void await_backward(std::unique_lock<std::mutex>& lock, const Ready& ready);

  Pass& open_pass(double factor);
  bool close_pass();
  void hold_back(std::unique_lock<std::mutex>& lock);
  template <class Ready>
  bool pause(std::unique_lock<std::mutex>& lock, Pause::Place place, GiveUp give_up,
             const Ready& ready);

  Exchange& exchange_;
  Exchange& meeting_place_;
  const Plan& plan_;
  GradientStore& gradients_;
  Pacing pacing_;
  std::function<void()> check_interrupt_;
  std::vector<GradientEdit> edits_;  // Since the last pass opened.
  bool was_read_ = false;            // Likewise.
  bool must_forget_rounding_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Pass> passes_;  // The worker has the first, and backward the last unless it has ended.
  bool is_working_ = false;
  bool is_starved_ = false;  // The worker is waiting for this rank's backward.
  Pause pause_;
  std::optional<Presence> presence_;
  std::exception_ptr failure_;
  std::size_t waiting_bytes_ = 0;
  std::atomic<std::uint64_t> progress_ = 1;
  std::uint64_t stalled_at_ = 0;
  std::uint64_t deadlocked_at_ = 0;
  ThreadPool pool_;
};

}  // namespace shoal::training
