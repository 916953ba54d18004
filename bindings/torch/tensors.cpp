#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "errors.h"
#include "shoal/shared_buffer.h"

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

DataType data_type_for(at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return DataType::boolean;
    case at::kByte:
      return DataType::uint8;
    case at::kChar:
      return DataType::int8;
    case at::kUInt16:
      return DataType::uint16;
    case at::kShort:
      return DataType::int16;
    case at::kUInt32:
      return DataType::uint32;
    case at::kInt:
      return DataType::int32;
    case at::kUInt64:
      return DataType::uint64;
    case at::kLong:
      return DataType::int64;
    case at::kHalf:
      return DataType::float16;
    case at::kBFloat16:
      return DataType::bfloat16;
    case at::kFloat:
      return DataType::float32;
    case at::kDouble:
      return DataType::float64;
    case at::kComplexHalf:
      return DataType::complex32;
    case at::kComplexFloat:
      return DataType::complex64;
    case at::kComplexDouble:
      return DataType::complex128;
    case at::kFloat8_e4m3fn:
      return DataType::float8_e4m3fn;
    case at::kFloat8_e5m2:
      return DataType::float8_e5m2;
    case at::kFloat8_e4m3fnuz:
      return DataType::float8_e4m3fnuz;
    case at::kFloat8_e5m2fnuz:
      return DataType::float8_e5m2fnuz;
    default:
      return DataType::byte;
  }
}

Output array_of(const at::Tensor& dense, DataType type, bool is_written) {
  // Asking for a mutable pointer ends a lazy clone's sharing.
  void* data = is_written ? dense.mutable_data_ptr() : const_cast<void*>(dense.const_data_ptr());
  return {data, dense.nbytes() / size_of(type), type};
}

// torch has no copy kernel for some of the types that we move as bytes.
at::Tensor copyable(const at::Tensor& tensor) {
  if (data_type_for(tensor.scalar_type()) != DataType::byte) return tensor;
  const auto width = tensor.element_size();
  return tensor.view(width == 1 ? at::kByte : width == 2 ? at::kShort : at::kInt);
}

}  // namespace

at::Tensor shared_empty(at::IntArrayRef sizes, at::ScalarType type) {
  static auto* const allocator = new SharedAllocator;  // Tensors may outlive static objects.
  return at::detail::empty_generic(sizes, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU),
                                   type, std::nullopt);
}

Output Arrays::view(const at::Tensor& tensor, bool is_read, bool is_written) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_nested()) {
    reject_(c10::str("this call takes dense CPU tensors, and got a ", tensor.layout(),
                     " tensor on ", tensor.device()));
  }
  if (tensor.numel() != 0 && tensor.storage().data() == nullptr) {
    reject_("a tensor's storage has been freed");
  }
  const DataType type = data_type_for(tensor.scalar_type());
  if (tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg()) {
    return array_of(tensor, type, is_written);
  }
  if (is_written && at::has_internal_overlap(tensor) == at::MemOverlap::Yes) {
    reject_("several elements of an output share one memory location; clone() it first");
  }
  // Like any backend's, our writes are outside autograd, and may go to inference tensors.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor source = copyable(tensor);
  at::Tensor copy = at::empty(source.sizes(), at::TensorOptions(source.scalar_type()));
  if (is_read) copy.copy_(source);
  stand_ins_.push_back({copy, is_written ? source : at::Tensor()});
  return array_of(copy, type, true);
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
  if (stand_ins_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (const StandIn& stand_in : stand_ins_) {
    if (stand_in.target.defined()) stand_in.target.copy_(stand_in.copy);
  }
  stand_ins_.clear();
}

}  // namespace shoal::torch_binding
