#pragma once

#include <mutex>
#include <ranges>
#include <set>

#include "base/api.h"
#include "optim/leaf_hook.h"
#include "optim/placeholder.h"
#include "optim/shard_tensors.h"

namespace shoal::torch_binding {

// Makes sharded gradients look like tensors in .grad. It takes gradients from autograd, and turns
// what the program does to .grad into edits and reductions. gradient_link.cpp has the side that
// faces autograd, and gradient_values.cpp the side that faces the program.
//
// Scaling, clearing and the usual norms need no values. Anything else fetches the whole gradient,
// on the asking rank alone. If the program then edits those values, they replace the shards, as
// an assigned gradient does. While it holds on to them, each backward call writes to them.
class GradientLink : public std::enable_shared_from_this<GradientLink> {
 public:
  enum class Sync : std::uint8_t {
    always,
    where_cheap,  // Gradients are summed on this rank if sending them is costly.
    no_sync,      // The same, but the program expects to read this rank's own sum.
  };

  GradientLink(training::Optimizer& core, ShardTensors* tensors, c10::Device device,
               MakeWrapper make_wrapper, bool is_sending_costly);

  // Locks out the other threads. A signal handler may enter from a wait.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> enter();

  // These need the lock.
  void add(const ParameterSpec& spec);
  // Hands the reducer all that the program has done so far.
  void flush();
  void after_step();
  [[nodiscard]] bool was_released(int index) const { return parameters_[index].is_released; }

  // Leaves an ordinary tensor in .grad, for another optimizer to take over.
  void release(int index);
  // For when the optimizer goes. Placeholders keep their values.
  void retire();

  // Returns the earlier one.
  Sync set_sync(Sync sync);
  // A graph may have got a new AccumulateGrad, if a parameter's type was changed for a while.
  void renew_hooks();
  std::function<void()> after_backward;

  // For a backward call that may reach none of the parameters. It needs the lock.
  void watch_backward();

  // For LeafHook and GradWatch.
  bool take(int index, const at::Tensor& gradient, double factor);
  void before_read(int index);

  // What a placeholder can do. `factor` and the norm are float64 scalars.
  at::Tensor values(int index);
  at::Tensor norm(int index, double order);
  void scale(int index, const at::Tensor& factor, bool is_number);
  void zero(int index);
  // Makes `values` the ranks' mean, if the program may have made them differ.
  void average(int index);

 private:
  struct Parameter : ParameterSpec {
    Accumulator accumulator{};
    std::shared_ptr<GradWatch> watch{};
    at::Tensor placeholder{};
    std::shared_ptr<GradientCell> cell{};
    bool is_watched = false;
    bool is_released = false;
    bool is_shown = false;      // The placeholder was in .grad when that was last looked at.
    bool is_undecided = false;  // It is there only in case another rank has a gradient.
    at::Tensor deferred{};      // A sum that has not been sent.

    // Reading it does not call the watch.
    [[nodiscard]] at::Tensor& grad() const { return tensor.mutable_grad(); }
    [[nodiscard]] bool is_linked() const { return !is_local && !is_released; }
  };
  struct ResumeHook;
  using GiveUp = training::Reducer::GiveUp;
  using Presence = training::Reducer::Presence;

  [[nodiscard]] training::Reducer& reducer() const { return core_.reducer(); }
  [[nodiscard]] auto indices() const {
    return std::views::iota(0, static_cast<int>(parameters_.size()));
  }
  [[nodiscard]] bool fits(int index) const;
  [[nodiscard]] bool is_deferring() const { return sync_ != Sync::always && is_sending_costly_; }
  void hook(int index);
  void backward_ended();
  void drain();
  void deliver(int index, const at::Tensor& gradient, double factor);
  void deliver_deferred();

  void make_placeholder(int index);
  void show(int index, bool is_undecided);
  void hide(int index);
  void decide(int index);
  void notice_assignment(int index);
  void notice_changes(bool keeps_values = false);
  void average_edits();
  void refresh_values(bool only_differing);
  void require_whole_gradient() const;
  at::Tensor norm_of_mean(int index, double order);
  void check_guesses();
  std::function<at::Tensor()> promise(int index);

  training::Optimizer& core_;
  ShardTensors* tensors_;
  c10::Device device_;
  MakeWrapper make_wrapper_;
  bool is_sending_costly_;
  std::uint64_t number_;
  std::uint64_t fork_depth_ = fork_depth();
  std::recursive_mutex mutex_;
  std::vector<Parameter> parameters_;
  std::set<int> watched_tasks_;
  Sync sync_ = Sync::always;
  bool has_synced_too_early_ = false;  // The last backward call was reduced inside no_sync.
  bool has_lost_graph_ = false;        // The last backward call had create_graph.
  bool has_deferred_ = false;
  std::optional<double> pass_factor_;  // Once this backward call has delivered something.
  // Norms of this rank's own values, which were given out because the other ranks did not come.
  std::vector<std::tuple<int, double, at::Tensor>> guesses_;
};

// All of a placeholder's gradient, fetched if need be.
at::Tensor values_of(GradientCell& cell);

}  // namespace shoal::torch_binding
