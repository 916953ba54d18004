#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <stdexcept>

#include "dlpack.h"

namespace shoal::array_binding {

// Why an argument cannot be used. It completes "all_reduce: `out` ...".
struct Unusable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The memory of a Python array, which stays valid while this lives. Destroy it with the GIL held.
struct Export {
  std::unique_ptr<void, void (*)(void*)> owner{nullptr, nullptr};
  const dlpack::Tensor* tensor = nullptr;
  bool is_writable = true;
};

// Throws Unusable unless `array` is a DLPack array in the host's memory.
Export export_of(pybind11::handle array);

}  // namespace shoal::array_binding
