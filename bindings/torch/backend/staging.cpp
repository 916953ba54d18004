#include "backend/staging.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#include "backend/backend.h"
#include "base/api.h"
#include "collectives/api.h"

namespace shoal::torch_binding {
namespace {

using c10d::OpType;

// One for each device, since torch's allocator keeps freed memory for each stream apart.
c10::Stream staging_stream(c10::Device device) {
  static std::mutex mutex;
  static auto& streams = *new std::unordered_map<c10::Device, c10::Stream>;
  const std::lock_guard lock(mutex);
  if (const auto found = streams.find(device); found != streams.end()) return found->second;
  const c10::impl::VirtualGuardImpl runtime(device.type());
  return streams.emplace(device, runtime.getStreamFromGlobalPool(device, true)).first->second;
}

// Between matrices whose rows are contiguous. A device copies only such runs by itself.
void start_copy(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_contiguous() && from.is_contiguous()) {
    to.copy_(from, true);
    return;
  }
  for (std::int64_t row = 0; row < to.size(0); ++row) to[row].copy_(from[row], true);
}

// Whether `tensors` are each `factor` times as long as their counterparts in `parts`.
bool are_multiples(at::TensorList tensors, at::TensorList parts, std::int64_t factor) {
  return std::ranges::equal(tensors, parts, [&](const at::Tensor& whole, const at::Tensor& part) {
    return whole.numel() == factor * part.numel() && whole.dtype() == part.dtype();
  });
}

// Whether `lists` hold as many tensors for each rank as `own`, and this rank's are like those.
bool has_own_among(at::TensorList lists, at::TensorList own, const Communicator& comm) {
  return lists.size() == own.size() * comm.size() &&
         are_multiples(lists.slice(own.size() * comm.rank(), own.size()), own, 1);
}

}  // namespace

Staging::Staging(c10::Device device) : stream_(staging_stream(device)), inputs_ready_(device) {}

// A call whose lengths do not fit stays whole, and gets the error that it would on the CPU.
std::string Staging::divide(OpType type, at::TensorList inputs, at::TensorList outputs,
                            const Communicator& comm) {
  const bool is_in_place = type == OpType::ALLREDUCE || type == OpType::ALLREDUCE_COALESCED ||
                           type == OpType::REDUCE || type == OpType::BROADCAST;
  const bool scatters = type == OpType::_REDUCE_SCATTER_BASE || type == OpType::REDUCE_SCATTER;
  const at::TensorList wholes = scatters ? inputs : outputs;  // Alike on all ranks.
  const at::TensorList parts = scatters ? outputs : inputs;
  std::int64_t rows = 1;
  if (type == OpType::_ALLGATHER_BASE || type == OpType::_REDUCE_SCATTER_BASE) {
    rows = comm.size();
    if (!are_multiples(wholes, parts, rows)) return {};
  } else if (type == OpType::ALLGATHER || type == OpType::ALLGATHER_COALESCED || scatters) {
    if (!has_own_among(wholes, parts, comm)) return {};
  } else if (!is_in_place) {
    return {};
  }

  std::size_t bytes = 0;
  std::size_t column_bytes = 0;
  for (const at::Tensor& whole : wholes) {
    bytes += whole.numel() * whole.itemsize();
    column_bytes += rows * whole.itemsize();
  }
  if (bytes <= piece_bytes) return {};

  // The narrow wire's blocks stay where they are.
  constexpr std::size_t alignment = 256;
  piece_columns_ = static_cast<std::int64_t>(round_up(piece_bytes / column_bytes + 1, alignment));
  (scatters ? input_rows_ : output_rows_) = rows;
  inputs_are_overwritten_ = !is_in_place && std::ranges::any_of(inputs, [&](const auto& input) {
    return std::ranges::any_of(outputs, [&](const auto& out) { return out.is_alias_of(input); });
  });
  std::string label = "staged in pieces, of lengths";
  for (const at::Tensor& whole : wholes) {
    most_columns_ = std::max(most_columns_, whole.numel() / rows);
    label += ' ' + std::to_string(whole.numel());
  }
  return label;
}

void Staging::run(Communicator& comm, const std::function<void(Arrays&)>& body) {
  comm_ = &comm;
  for (;; first_column_ += piece_columns_) {
    Arrays arrays([&](const std::string& reason) { comm.reject(reason); }, shared_from_this());
    body(arrays);
    arrays.write_back();
    if (most_columns_ - first_column_ <= piece_columns_) return;
  }
}

const at::Tensor& Staging::matrix_for(const at::Tensor& tensor, const at::Tensor& source,
                                      bool is_read, bool is_written) {
  Matrix& matrix = matrices_[{tensor.unsafeGetTensorImpl(), is_written}];
  if (matrix.elements.defined()) return matrix.elements;
  inputs_ready_.precede();
  // A call that fails may let go of its tensors with copies under way.
  c10::impl::VirtualGuardImpl(device().type())
      .recordDataPtrOnStream(source.storage().data_ptr(), stream_);

  at::Tensor dense = source;
  if (!source.is_contiguous() || source.is_conj() || source.is_neg() ||
      (inputs_are_overwritten_ && !is_written)) {
    dense = at::empty(source.sizes(), source.options());
    if (is_read) dense.copy_(source);
    if (is_written) matrix.target = source;
  }
  const std::int64_t rows = is_written ? output_rows_ : input_rows_;
  return matrix.elements = dense.view({rows, dense.numel() / rows});
}

Output Staging::view(const at::Tensor& tensor, const at::Tensor& source, bool is_read,
                     bool is_written) {
  const c10::StreamGuard on_our_stream(stream_);
  const at::Tensor& matrix = matrix_for(tensor, source, is_read, is_written);
  const std::int64_t first = std::min(first_column_, matrix.size(1));
  const at::Tensor piece =
      matrix.narrow(1, first, std::min(piece_columns_, matrix.size(1) - first));
  const at::Tensor on_host =
      at::empty(piece.sizes(), at::TensorOptions(piece.scalar_type()).pinned_memory(true));
  (is_written ? returning_ : sent_).push_back({piece, on_host});
  if (is_read) {
    start_copy(on_host, piece);
    await_copies();
  }
  const DataType type = data_type_for(tensor.scalar_type());
  return {on_host.mutable_data_ptr(), on_host.nbytes() / size_of(type), type};
}

void Staging::write_back() {
  sent_.clear();
  if (returning_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::StreamGuard on_our_stream(stream_);
  for (const Transfer& transfer : returning_) start_copy(transfer.on_device, transfer.on_host);
  if (most_columns_ - first_column_ <= piece_columns_) {
    for (const auto& [key, matrix] : matrices_) {
      if (matrix.target.defined()) matrix.target.copy_(matrix.elements.view(matrix.target.sizes()));
    }
    matrices_.clear();
  }
  await_copies();
  returning_.clear();
}

// The device may first have any amount of the caller's work to do, and its own way to wait would
// see neither Ctrl-C nor the group's failure.
void Staging::await_copies() const {
  using namespace std::chrono_literals;
  c10::Event copied(device().type());
  copied.record(stream_);
  const auto start = std::chrono::steady_clock::now();
  auto next_look = start + 50ms;
  while (!copied.query()) {
    const auto now = std::chrono::steady_clock::now();
    now - start < 200us ? std::this_thread::yield() : std::this_thread::sleep_for(20us);
    if (now < next_look || comm_ == nullptr) continue;
    next_look = now + 50ms;
    if (UninterruptibleSection::allows_interrupt(start)) check_python_interrupt();
    if (auto failure = comm_->failure()) throw Error(std::move(*failure));
  }
}

}  // namespace shoal::torch_binding
