#include "optim/placeholder.h"

#include <torch/csrc/autograd/variable.h>
#include <torch/csrc/python_headers.h>

#include "optim/gradient_link.h"

namespace shoal::torch_binding {
namespace {

using torch::autograd::AutogradMeta;

void drop_cell(void* cell) {
  delete static_cast<std::shared_ptr<GradientCell>*>(cell);
}

std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

struct WatchedMeta final : AutogradMeta {
  explicit WatchedMeta(AutogradMeta& old) {
    name_.swap(old.name_);
    std::swap(grad_, old.grad_);
    std::swap(grad_accumulator_, old.grad_accumulator_);
    fw_grad_.swap(old.fw_grad_);
    hooks_.swap(old.hooks_);
    cpp_hooks_list_.swap(old.cpp_hooks_list_);
    post_acc_grad_hooks_.swap(old.post_acc_grad_hooks_);
    requires_grad_ = old.requires_grad_;
    grad_dtype_ = old.grad_dtype_;
    allow_grad_dtype_mismatch_ = old.allow_grad_dtype_mismatch_;
  }

  const at::Tensor& grad() const override {
    if (grad_.defined() && grad_.unsafeGetTensorImpl() != watch->plain) {
      if (const auto link = watch->link.lock()) link->before_read(watch->index);
    }
    return grad_;
  }

  std::shared_ptr<GradWatch> watch;
};

WatchedMeta* watched_meta_of(const at::Tensor& parameter) {
  return dynamic_cast<WatchedMeta*>(torch::autograd::impl::get_autograd_meta(parameter));
}

}  // namespace

void GradientCell::mark_clean() {
  is_edited = false;
  digest = digest_of(values);
  version = version_of(values);
}

// An edit through .data or NumPy leaves the version alone.
bool GradientCell::find_edit() {
  if (!values.defined() || is_edited) return is_edited;
  is_edited = version_of(values) != version || digest_of(values) != digest;
  may_differ |= is_edited;
  return is_edited;
}

// The cell is kept in the Storage, which aliases share. So does a tensor whose .data is set to a
// placeholder, and that must not follow a null pointer.
void attach_cell(const at::Tensor& wrapper, std::shared_ptr<GradientCell> cell) {
  c10::StorageImpl& storage = *wrapper.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(
      {nullptr, new std::shared_ptr(std::move(cell)), drop_cell, wrapper.device()});
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(
      "shoal: this tensor was given the memory of a sharded .grad, which has none. Give it "
      "grad.clone() instead.");
}

std::shared_ptr<GradientCell> cell_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return nullptr;
  const at::DataPtr& data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  const auto* cell = data.cast_context<std::shared_ptr<GradientCell>>(drop_cell);
  return cell != nullptr ? *cell : nullptr;
}

// The Python object and the tensor have one reference to each other.
bool is_held(const at::Tensor& placeholder, std::size_t references) {
  return placeholder.use_count() > references + 1 || placeholder.storage().use_count() > 1 ||
         Py_REFCNT(placeholder.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj()) > 1;
}

bool watch_grad(const at::Tensor& parameter, std::shared_ptr<GradWatch> watch) {
  AutogradMeta& meta = *torch::autograd::impl::materialize_autograd_meta(parameter);
  if (meta.is_view_) return false;
  if (watched_meta_of(parameter) == nullptr) {
    parameter.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<WatchedMeta>(meta));
  }
  watched_meta_of(parameter)->watch = std::move(watch);
  return true;
}

std::shared_ptr<GradWatch> watch_of(const at::Tensor& parameter) {
  const WatchedMeta* meta = watched_meta_of(parameter);
  return meta != nullptr ? meta->watch : nullptr;
}

}  // namespace shoal::torch_binding
