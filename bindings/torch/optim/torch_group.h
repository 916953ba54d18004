#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace shoal::torch_binding {

// The collectives of any torch group, on flat tensors. On a device the current stream waits for
// each, and the host does not. With no group, this rank is alone.
class TorchGroup {
 public:
  explicit TorchGroup(c10::intrusive_ptr<c10d::ProcessGroup> group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const { return group_ ? group_->getRank() : 0; }
  [[nodiscard]] int size() const { return group_ ? group_->getSize() : 1; }

  // This rank's slice of the sum, in `slice` if that is given.
  at::Tensor reduce_scatter(at::Tensor whole, at::Tensor slice = {}) const {
    if (!is_needed_for(whole)) return slice.defined() ? slice.copy_(whole) : whole;
    if (!slice.defined()) slice = whole.new_empty({whole.numel() / size()});
    finish(reduce_scatter_on(*group_, slice, whole));
    return slice;
  }

  // `whole` has this rank's slice in its place. Only the vendors' libraries promise to gather in
  // place.
  void all_gather(const at::Tensor& whole) const {
    if (!is_needed_for(whole)) return;
    at::Tensor bytes = whole.view(at::kByte);
    at::Tensor slice = bytes.view({size(), -1})[rank()];
    if (slice.is_cpu()) slice = slice.clone();
    finish(all_gather_on(*group_, bytes, slice));
  }

  void all_reduce(const at::Tensor& data, c10d::ReduceOp::RedOpType op) const {
    if (!is_needed_for(data)) return;
    std::vector tensors{data};
    c10d::AllreduceOptions options;
    options.reduceOp = op;
    finish(group_->allreduce(tensors, options));
  }

  // From rank 0.
  void broadcast(const at::Tensor& data) const {
    if (!is_needed_for(data)) return;
    std::vector tensors{data.view(at::kByte)};
    finish(group_->broadcast(tensors));
  }

  void abort() const {
    if (group_) group_->abort();
  }

 private:
  using Work = c10::intrusive_ptr<c10d::Work>;

  [[nodiscard]] bool is_needed_for(const at::Tensor& data) const {
    return group_ && data.numel() != 0;
  }

  static void finish(const Work& work) {
    if (work) work->wait();
  }

  // Newer versions of torch have renamed these two calls, and deprecate the old names.
  static Work reduce_scatter_on(auto& group, at::Tensor& output, at::Tensor& input) {
    if constexpr (requires { group.reduce_scatter_single(output, input); }) {
      return group.reduce_scatter_single(output, input);
    } else {
      return group._reduce_scatter_base(output, input);
    }
  }

  static Work all_gather_on(auto& group, at::Tensor& output, at::Tensor& input) {
    if constexpr (requires { group.all_gather_single(output, input); }) {
      return group.all_gather_single(output, input);
    } else {
      return group._allgather_base(output, input);
    }
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace shoal::torch_binding
