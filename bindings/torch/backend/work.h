#pragma once

#include <mutex>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "shoal/work.h"
#include "tensors.h"

namespace shoal::torch_binding {

// A call as torch sees it. While the profiler runs, it is an event named `title`.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(int rank, c10d::OpType type, const char* title, at::TensorList inputs,
            std::vector<at::Tensor> outputs, std::uint64_t number);
  ~TorchWork() override;

  // Makes this stand for `work`. Without it, this stands for a call that has already succeeded.
  // `arrays` are written back when the work is done.
  void follow(shoal::Work work, std::optional<Arrays> arrays = std::nullopt);

  // Passes the outcome of a call that is done on to the tensors, the profiler and the future.
  void settle();

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override { return work_ ? work_->source() : -1; }
  std::vector<at::Tensor> result() override;
  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  std::uint64_t getSequencenumber() const override { return number_; }

 private:
  [[nodiscard]] bool is_done() const { return !work_ || work_->done(); }
  void settle_when_done();
  void complete(c10::ivalue::Future& future) const;

  std::vector<at::Tensor> outputs_;
  std::uint64_t number_;
  std::optional<shoal::Work> work_;
  std::optional<Arrays> arrays_;

  std::mutex settle_mutex_;
  bool settled_ = false;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Made when asked for, which is rare.
};

// The calls that were made between startCoalescing and endCoalescing.
class WorkBatch final : public c10d::Work {
 public:
  explicit WorkBatch(std::vector<c10::intrusive_ptr<c10d::Work>> works)
      : works_(std::move(works)) {}

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

}  // namespace shoal::torch_binding
