#pragma once

#include <map>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "shoal/communicator.h"
#include "side_stream.h"
#include "tensors.h"

namespace shoal::torch_binding {

// Takes one call's tensors from a device to pinned host memory and back.
//
// The copies run on a stream of ours, after all that the caller's stream held when the call was
// made. A call is done only when its results are on the device, so any stream may then use them.
class Staging : public std::enable_shared_from_this<Staging> {
 public:
  // About how much pinned memory a divided call holds. It must be the same on all ranks.
  static inline std::size_t piece_bytes = 32 << 20;

  // Null for CPU tensors. Call it on the thread that makes the call.
  static std::shared_ptr<Staging> for_call(at::TensorList inputs, at::TensorList outputs) {
    const at::TensorList tensors = inputs.empty() ? outputs : inputs;
    if (tensors.empty() || tensors.front().is_cpu()) return nullptr;
    return std::make_shared<Staging>(tensors.front().device());
  }

  explicit Staging(c10::Device device);

  // Has a long call run in pieces, if every rank can tell where to cut. Returns what the ranks must
  // then agree on besides.
  std::string divide(c10d::OpType type, at::TensorList inputs, at::TensorList outputs,
                     const Communicator& comm);

  // Calls `body` for each piece, with arrays that show that piece of every tensor.
  void run(Communicator& comm, const std::function<void(Arrays&)>& body);

  // The rest is for Arrays. `source` is `tensor` in a type that torch can copy.
  [[nodiscard]] c10::Device device() const { return stream_.device(); }
  Output view(const at::Tensor& tensor, const at::Tensor& source, bool is_read, bool is_written);
  void write_back();

 private:
  // A tensor as a contiguous matrix on the device. A piece is some of its columns.
  struct Matrix {
    at::Tensor elements;
    at::Tensor target;  // The written tensor that `elements` is a copy of, if it is one.
  };

  struct Transfer {
    at::Tensor on_device;
    at::Tensor on_host;
  };

  const at::Tensor& matrix_for(const at::Tensor& tensor, const at::Tensor& source, bool is_read,
                               bool is_written);
  void await_copies() const;

  c10::Stream stream_;
  StreamMark inputs_ready_;
  const Communicator* comm_ = nullptr;

  std::int64_t first_column_ = 0;
  std::int64_t piece_columns_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t most_columns_ = 0;
  std::int64_t input_rows_ = 1;
  std::int64_t output_rows_ = 1;
  bool inputs_are_overwritten_ = false;

  std::map<std::pair<const c10::TensorImpl*, bool>, Matrix> matrices_;
  std::vector<Transfer> sent_;
  std::vector<Transfer> returning_;
};

}  // namespace shoal::torch_binding
