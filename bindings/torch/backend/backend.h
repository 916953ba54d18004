#pragma once

#include <atomic>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "backend/work.h"
#include "shoal/communicator.h"

namespace shoal::torch_binding {

// What the backend needs from the Python interpreter.
void check_python_interrupt();
// Runs the pending handlers of all signals, on the main thread only, and throws what they raise.
void run_python_signal_handlers();
void without_gil(const std::function<void()>& body);

// Call once, before any group exists.
void pass_lazy_views_to_backend();

// The "shoal" backend of torch.distributed. Where torch has renamed a method, we override the old
// name, which all versions have and the new one forwards to.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  static c10::intrusive_ptr<c10d::Backend> create(const c10d::DistributedBackendOptions& options);

  // As with NCCL, a blocking call returns no Work. The flight recorder would show it as unfinished
  // for ever, so it gets one if this is set, which must be done before any group exists.
  static inline bool is_recorded = false;

  Backend(c10d::Store& store, int rank, int size, const GroupOptions& options);
  ~Backend() override;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "shoal"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return issued_; }
  c10d::ErrorType getError() override;
  void abort() override;
  void shutdown() override;
  void waitForPendingWorks() override;

  Communicator& communicator() { return comm_; }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;

  bool supportsTensorAlloc(c10::DeviceIndex /*device*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override;

  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks) override;
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
  // An override in the versions of torch that have it.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options);
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input,
                        std::vector<std::int64_t>& output_rows,
                        std::vector<std::int64_t>& input_rows,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // Asynchronous calls whose data crosses between nodes in `format`. `residuals` may be null.
  WorkPtr narrow_all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, WireFormat format,
                            const std::shared_ptr<Residuals>& residuals);
  WorkPtr narrow_reduce_scatter(const at::Tensor& output, const at::Tensor& input,
                                const c10d::ReduceOp& op, WireFormat format,
                                const std::shared_ptr<Residuals>& residuals);
  WorkPtr narrow_all_gather(const at::Tensor& output, const at::Tensor& input, WireFormat format);

 private:
  struct Entry {
    c10d::OpType type;
    const char* title;
    at::TensorList inputs;
    at::TensorList outputs;
    std::string label{};
    bool is_divisible = true;  // Whether a call on part of the tensors does the same to that part.
  };

  template <class CallOptions, class Body>
  WorkPtr collective(Entry entry, const CallOptions& options, Body body);
  WorkPtr message(c10d::OpType type, const char* title, Tensors& tensors, int peer, int tag);
  WorkPtr remember(WorkPtr work);

  Communicator comm_;
  c10::intrusive_ptr<Options> options_;
  std::atomic<std::uint64_t> issued_ = 0;

  std::mutex batch_mutex_;
  std::optional<std::vector<WorkPtr>> batch_;
};

}  // namespace shoal::torch_binding
