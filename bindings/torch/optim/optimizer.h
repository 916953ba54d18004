#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/variable.h>

#include <mutex>
#include <set>

#include "backend/backend.h"
#include "base/api.h"
#include "training/api.h"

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

// Connects an optimizer to torch: takes gradients from autograd, and notices what the program does
// to .grad and to the parameters. A subclass keeps the weights, and steps.
class TorchOptimizer : public std::enable_shared_from_this<TorchOptimizer> {
 public:
  template <class Route, class... Arguments>
  static std::shared_ptr<Route> create(Arguments&&... arguments) {
    // Its threads may need the GIL to finish. A forked child does not have them, and lets it be.
    const auto destroy = [](TorchOptimizer* optimizer) {
      if (optimizer->fork_depth_ == fork_depth()) without_gil([&] { delete optimizer; });
    };
    return {new Route(std::forward<Arguments>(arguments)...), destroy};
  }

  // What the loss of the backward call under way was multiplied by, for every optimizer: `scale`,
  // and a scalar that only a device knows.
  static void set_backward_scale(double scale, std::optional<at::Tensor> on_device);

  TorchOptimizer(const TorchOptimizer&) = delete;
  TorchOptimizer& operator=(const TorchOptimizer&) = delete;
  virtual ~TorchOptimizer();

  void add(std::vector<ParameterSpec> specs);

  // For a local parameter whose weights and gradient are inside other tensors. Holds for one step.
  void set_local(int index, at::Tensor weights, std::optional<at::Tensor> gradient);

  // Whether gradients are to be summed on this rank until further notice, if sending them is
  // costly.
  bool set_deferring(bool deferring);

  // What a placeholder can do. `factor` and the norm, of order 2 or infinity, are float64 scalars.
  void edit(int index, const training::GradientEdit& edit);
  virtual void scale_by(int index, const at::Tensor& factor);
  at::Tensor norm(int index, bool is_largest);

  // A flat view of this rank's piece of a parameter.
  [[nodiscard]] at::Tensor weights_piece(int index) const;

  [[nodiscard]] virtual const training::Plan& plan() const = 0;

 protected:
  struct Parameter : ParameterSpec {
    decltype(torch::autograd::impl::grad_accumulator(at::Tensor())) accumulator{};
    bool shows_placeholder = false;
    at::Tensor deferred{};
    std::optional<at::Tensor> local_gradient{};  // From set_local; undefined for "it has none".
    at::Tensor flat_gradient{};                  // What a StepRequest points to.
  };

  TorchOptimizer(c10::Device device, bool can_defer) : device_(device), can_defer_(can_defer) {}

  // A flat view, or a copy if the tensor is not laid out as the parameter is.
  static at::Tensor flattened(const at::Tensor& tensor, const ParameterSpec& parameter);

  // Agrees on new parameters with the other ranks, and calls move() for each sharded one.
  virtual void take(std::span<const training::ParameterShape> shapes,
                    std::span<const ParameterSpec> specs) = 0;
  static void move(const ParameterSpec& parameter, const at::Tensor& flat_memory);
  // Where the model has a sharded parameter, and this rank's piece as the optimizer writes it.
  [[nodiscard]] virtual Output memory_of(int index) const = 0;
  [[nodiscard]] virtual at::Tensor sharded_piece(int index) const = 0;
  // `flat` is the optimizer's to keep.
  virtual training::LocalGradient wrap(int index, at::Tensor flat) = 0;
  virtual at::Tensor find_norm(int index, bool is_largest) = 0;
  virtual training::Reducer& reducer() = 0;

  [[nodiscard]] std::unique_lock<std::mutex> enter();
  training::StepRequest prepare_request();
  void drop_request();
  void show_placeholders();
  // A graph that saved the old weights must refuse to run backward, as after any in-place change.
  void mark_changed(int index);

  c10::Device device_;
  std::vector<Parameter> parameters_;
  std::vector<training::LocalParameter> locals_;  // What a StepRequest points to.

 private:
  struct GradientHook;
  struct ResumeHook;

  [[nodiscard]] bool owns(int index) const;
  void hook(int index);
  bool take_gradient(int index, const at::Tensor& scaled);
  void watch_backward();
  void call_after_backward(void (TorchOptimizer::*method)());
  void backward_ended();
  void drain();
  void notice_changes();
  void deliver(int index, const at::Tensor& gradient, double factor);
  void deliver_deferred();

  std::uint64_t fork_depth_ = fork_depth();
  bool can_defer_;
  std::mutex mutex_;
  std::vector<int> groups_;
  bool is_deferring_ = false;
  bool has_deferred_ = false;
  bool has_noticed_ = false;  // Since the last backward call, for placeholders' operations.
  std::set<int> watched_tasks_;
};

}  // namespace shoal::torch_binding
