#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>
#include <set>

#include "base/process.h"
#include "sharding/optimizer.h"

namespace shoal::torch_binding {

struct ParameterSpec {
  at::Tensor tensor;
  // Its dimensions from the outermost in memory to the innermost. Elements are numbered that way.
  std::vector<std::int64_t> dim_order;
  int group;
  // Stands in its .grad while the gradient is sharded. Without one, the parameter is local.
  std::optional<at::Tensor> placeholder;
  double norm_weight;
};

// Connects a sharding::Optimizer to torch: takes gradients from autograd, notices what the program
// does to .grad, and puts the parameters in the optimizer's memory.
class TorchOptimizer : public std::enable_shared_from_this<TorchOptimizer> {
 public:
  static std::shared_ptr<TorchOptimizer> create(std::unique_ptr<sharding::Exchange> exchange,
                                                sharding::OptimizerOptions options);

  // What the loss of the backward call under way was multiplied by, for every optimizer.
  static void set_backward_scale(double scale);

  TorchOptimizer(std::unique_ptr<sharding::Exchange> exchange, sharding::OptimizerOptions options);
  ~TorchOptimizer();

  void add(std::vector<ParameterSpec> specs);

  // For a local parameter whose weights and gradient are inside other tensors. Holds for one step.
  void set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient);

  sharding::StepResult step(const std::vector<kernels::UpdateSettings>& settings,
                            std::optional<double> max_norm);

  // Whether gradients are to be summed on this rank until further notice, if sending them is
  // costly.
  bool set_deferring(bool deferring);

  // What a placeholder can do.
  void edit(int index, const sharding::GradientEdit& edit);
  kernels::Magnitude magnitude(int index);

  void begin_checkpoint(bool overwriting);
  void end_checkpoint();
  // Flat views of this rank's piece of a parameter.
  [[nodiscard]] at::Tensor weights_piece(int index) const;
  [[nodiscard]] at::Tensor state_piece(int index, sharding::Slot slot) const;

  sharding::Optimizer& core() { return core_; }

 private:
  struct Parameter : ParameterSpec {
    decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator{};
    bool shows_placeholder = false;
    at::Tensor deferred{};
    std::optional<at::Tensor> local_gradient{};  // From set_local; undefined for "it has none".
  };

  struct GradientHook;
  struct ResumeHook;

  [[nodiscard]] std::unique_lock<std::mutex> enter();
  [[nodiscard]] bool owns(int index) const;
  void hook(int index);
  bool take_gradient(int index, const at::Tensor& gradient);
  void watch_backward();
  void backward_ended();
  void notice_changes();
  void show_placeholders();
  void deliver(int index, const at::Tensor& gradient, double factor);
  void deliver_deferred();
  sharding::StepRequest prepare_request();

  std::uint64_t fork_depth_ = fork_depth();
  bool can_defer_;
  sharding::Optimizer core_;
  std::mutex mutex_;
  std::vector<Parameter> parameters_;
  std::vector<int> groups_;
  bool is_deferring_ = false;
  bool has_deferred_ = false;
  bool has_noticed_ = false;  // Since the last backward call, for placeholders' operations.
  std::set<int> watched_tasks_;

  // What a StepRequest points to.
  std::vector<sharding::LocalParameter> locals_;
  std::vector<at::Tensor> local_gradients_;
};

}  // namespace shoal::torch_binding
