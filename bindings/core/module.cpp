// shoal._core: what Python needs of Shoal without torch.

#include <pybind11/pybind11.h>

#include "shoal/error.h"

namespace py = pybind11;

namespace shoal::core_binding {

void define_arrays(py::module_& module);
void define_doctor(py::module_& module);
void define_geometry(py::module_& core);
void define_launch(py::module_& module);
void define_settings(py::module_& module);
void define_signals(py::module_& module);

PYBIND11_MODULE(_core, module) {
  py::register_local_exception<Error>(module, "Error", PyExc_RuntimeError);
  define_arrays(module);
  define_doctor(module);
  define_geometry(module);
  define_launch(module);
  define_settings(module);
  define_signals(module);
}

}  // namespace shoal::core_binding
