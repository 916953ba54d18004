// The narrow wire's part of shoal._torch.

#include <torch/csrc/utils/pybind.h>

#include "backend/backend.h"

PYBIND11_MAKE_OPAQUE(shoal::Residuals)

namespace py = pybind11;

namespace shoal::torch_binding {

void define_wire(py::module_& module) {
  py::enum_<WireFormat>(module, "WireFormat")
      .value("exact", WireFormat::exact)
      .value("bfloat16", WireFormat::bfloat16)
      .value("float8", WireFormat::float8);
  py::class_<Residuals, std::shared_ptr<Residuals>>(module, "Residuals").def(py::init<>());

  const py::call_guard<py::gil_scoped_release> released;
  module.def("narrow_all_reduce", &Backend::narrow_all_reduce, released);
  module.def("narrow_reduce_scatter", &Backend::narrow_reduce_scatter, released);
  module.def("narrow_all_gather", &Backend::narrow_all_gather, released);
}

}  // namespace shoal::torch_binding
