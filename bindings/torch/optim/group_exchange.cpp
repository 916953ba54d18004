#include "optim/group_exchange.h"

#include <ATen/ops/mul.h>

#include "base/api.h"
#include "optim/torch_group.h"
#include "tensors.h"

namespace shoal::torch_binding {
namespace {

class GroupExchange final : public training::Exchange {
 public:
  explicit GroupExchange(c10::intrusive_ptr<c10d::ProcessGroup> group) : group_(std::move(group)) {}

  [[nodiscard]] int rank() const override { return group_.rank(); }
  [[nodiscard]] int size() const override { return group_.size(); }
  Communicator* node() override { return nullptr; }
  [[nodiscard]] std::size_t chunk_bytes() const override {
    return round_up(4 * mib / size(), 4 * kib);
  }

  void reduce_scatter(std::span<const Input> inputs, Output output, double factor) override {
    const at::Tensor sum = tensor_over(output);
    const at::Tensor parts = at::empty({size(), sum.numel()}, sum.options());
    for (int rank = 0; rank < size(); ++rank) {
      at::Tensor part = parts[rank];
      at::mul_out(part, tensor_over(inputs[rank]), at::scalar_tensor(factor, sum.options()));
    }
    group_.reduce_scatter(parts.view(-1), sum);
  }

  void all_gather(Output parts) override { group_.all_gather(tensor_over(parts)); }

  void all_reduce(Output data, ReduceOp op) override {
    using Op = c10d::ReduceOp;
    group_.all_reduce(tensor_over(data), op == ReduceOp::sum   ? Op::SUM
                                         : op == ReduceOp::min ? Op::MIN
                                                               : Op::MAX);
  }

  void broadcast(Output data) override { group_.broadcast(tensor_over(data)); }
  void abort(const std::string& /*reason*/) override { group_.abort(); }

 private:
  TorchGroup group_;
};

}  // namespace

std::unique_ptr<training::Exchange> exchange_over(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  return std::make_unique<GroupExchange>(std::move(group));
}

}  // namespace shoal::torch_binding
