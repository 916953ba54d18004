#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/from_blob.h>

#include "backend/staging.h"
#include "errors.h"
#include "host/api.h"
#include "kernels/api.h"
#include "shoal/shared_buffer.h"
#include "threads.h"

namespace shoal::torch_binding {
namespace {

struct SharedAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    auto* buffer = translating_errors([&] { return new SharedBuffer(bytes); });
    return {buffer->data(), buffer, [](void* owner) { delete static_cast<SharedBuffer*>(owner); },
            c10::kCPU};
  }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

constexpr auto data_types = std::to_array<std::pair<at::ScalarType, DataType>>({
    {at::kFloat, DataType::float32},
    {at::kBFloat16, DataType::bfloat16},
    {at::kHalf, DataType::float16},
    {at::kDouble, DataType::float64},
    {at::kLong, DataType::int64},
    {at::kInt, DataType::int32},
    {at::kByte, DataType::uint8},
    {at::kBool, DataType::boolean},
    {at::kChar, DataType::int8},
    {at::kShort, DataType::int16},
    {at::kUInt16, DataType::uint16},
    {at::kUInt32, DataType::uint32},
    {at::kUInt64, DataType::uint64},
    {at::kComplexHalf, DataType::complex32},
    {at::kComplexFloat, DataType::complex64},
    {at::kComplexDouble, DataType::complex128},
    {at::kFloat8_e4m3fn, DataType::float8_e4m3fn},
    {at::kFloat8_e5m2, DataType::float8_e5m2},
    {at::kFloat8_e4m3fnuz, DataType::float8_e4m3fnuz},
    {at::kFloat8_e5m2fnuz, DataType::float8_e5m2fnuz},
});

at::ScalarType scalar_type_for(DataType type) {
  for (const auto& [theirs, ours] : data_types) {
    if (ours == type) return theirs;
  }
  return at::kByte;
}

// torch has no copy kernel for some of the types that we move as bytes.
at::Tensor copyable(const at::Tensor& tensor) {
  if (data_type_for(tensor.scalar_type()) != DataType::byte) return tensor;
  const auto width = tensor.element_size();
  return tensor.view(width == 1 ? at::kByte : width == 2 ? at::kShort : at::kInt);
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.numel() != 0 && !tensor.is_conj() && !tensor.is_neg();
}

kernels::Strided strided(const at::Tensor& tensor, bool is_written) {
  return {array_of(tensor, is_written).data, tensor.element_size(), tensor.sizes(),
          tensor.strides()};
}

at::Tensor stand_in_for(const at::Tensor& tensor, bool is_read) {
  const auto block = host::temporary_block(std::max<std::size_t>(tensor.nbytes(), 1));
  at::Tensor copy = at::from_blob(
      block.get(), tensor.sizes(), [block](void*) {}, at::TensorOptions(tensor.scalar_type()),
      c10::kCPU);
  if (!is_read) return copy;
  if (!is_plain(tensor)) return copy.copy_(tensor);
  strided(tensor, false).pack(block.get(), parallel_for);
  return copy;
}

}  // namespace

at::Tensor packed(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : stand_in_for(tensor, true);
}

DataType data_type_for(at::ScalarType type) {
  for (const auto& [theirs, ours] : data_types) {
    if (theirs == type) return ours;
  }
  return DataType::byte;
}

Output array_of(const at::Tensor& dense, bool is_written) {
  const DataType type = data_type_for(dense.scalar_type());
  // Asking for a mutable pointer ends a lazy clone's sharing.
  void* data = is_written ? dense.mutable_data_ptr() : const_cast<void*>(dense.const_data_ptr());
  return {data, dense.nbytes() / size_of(type), type};
}

at::Tensor tensor_over(Input array, std::shared_ptr<void> owner) {
  return at::from_blob(
      const_cast<std::byte*>(array.data), {static_cast<std::int64_t>(array.count)},
      [owner = std::move(owner)](void*) {}, at::TensorOptions(scalar_type_for(array.type)),
      c10::kCPU);
}

bool is_dense_in(const at::Tensor& tensor, at::IntArrayRef dim_order) {
  if (tensor.layout() != at::kStrided || tensor.dim() != std::ssize(dim_order)) return false;
  if (std::ranges::is_sorted(dim_order)) return tensor.is_contiguous();
  return tensor.detach().permute(dim_order).is_contiguous();
}

at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType type) {
  static auto* const allocator = new SharedAllocator;  // Tensors may outlive static objects.
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

Output Arrays::view(const at::Tensor& tensor, bool is_read, bool is_written) {
  const bool is_elsewhere = staging_ ? tensor.device() != staging_->device() : !tensor.is_cpu();
  if (is_elsewhere || tensor.layout() != at::kStrided || tensor.is_nested()) {
    reject_(c10::str("this call takes dense tensors on one device, and got a ", tensor.layout(),
                     " tensor on ", tensor.device()));
  }
  if (tensor.numel() != 0 && tensor.storage().data() == nullptr) {
    reject_("a tensor's storage has been freed");
  }
  if (!staging_ && tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) {
    return array_of(tensor, is_written);
  }
  if (is_written && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    reject_("several elements of an output share one memory location; clone() it first");
  }
  // Like any backend's, our writes are outside autograd, and may go to inference tensors.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor source = copyable(tensor);
  if (staging_) return staging_->view(tensor, source, is_read, is_written);
  const at::Tensor copy = stand_in_for(source, is_read);
  stand_ins_.push_back({copy, is_written ? source : at::Tensor()});
  const DataType type = data_type_for(tensor.scalar_type());
  return {copy.mutable_data_ptr(), copy.nbytes() / size_of(type), type};
}

Input Arrays::read(const at::Tensor& tensor) {
  return view(tensor, true, false);
}

Output Arrays::write(const at::Tensor& tensor) {
  return view(tensor, false, true);
}

Output Arrays::update(const at::Tensor& tensor) {
  return view(tensor, true, true);
}

std::vector<Input> Arrays::read(at::TensorList tensors) {
  std::vector<Input> arrays;
  for (const at::Tensor& tensor : tensors) arrays.push_back(read(tensor));
  return arrays;
}

std::vector<Output> Arrays::write(at::TensorList tensors) {
  std::vector<Output> arrays;
  for (const at::Tensor& tensor : tensors) arrays.push_back(write(tensor));
  return arrays;
}

void Arrays::write_back() {
  if (staging_) staging_->write_back();
  if (stand_ins_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (const auto& [copy, target] : stand_ins_) {
    if (!target.defined()) continue;
    if (is_plain(target)) {
      strided(target, true).unpack(array_of(copy, false).data, parallel_for);
    } else {
      target.copy_(copy);
    }
  }
  stand_ins_.clear();
}

}  // namespace shoal::torch_binding
