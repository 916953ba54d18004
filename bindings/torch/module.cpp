// shoal._torch

#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"
#include "errors.h"

namespace py = pybind11;

namespace shoal::torch_binding {
namespace {

unsigned long main_thread = 0;

}  // namespace

// Only Ctrl-C ends a wait. Handlers of other signals run once the call is over, as they do with
// other backends, so that they may make collective calls themselves.
void check_python_interrupt() {
  if (PyThread_get_thread_ident() != main_thread || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return;
  PyErr_SetInterrupt();
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void without_gil(const std::function<void()>& body) {
  std::optional<py::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  body();
}

void define_inference(py::module_& module);
void define_optimizer(py::module_& module);
void define_wire(py::module_& module);

PYBIND11_MODULE(_torch, module) {
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();

  pass_lazy_views_to_backend();
  define_wire(module);
  define_optimizer(module);
  define_inference(module);

  // In a job with a device_id, new_group makes this call on the ranks that it leaves out, if the
  // backend supports splitting. Our groups form without them.
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def("perform_nocolor_split", [](const Backend&, const py::object& /*device*/) {})
      .def("node_of",
           [](Backend& backend, int rank) {
             return translating_errors([&] { return backend.communicator().node_of(rank); });
           })
      .def("transport_to",
           [](Backend& backend, int rank) {
             return translating_errors([&] { return backend.communicator().transport_to(rank); });
           })
      .def("traffic", [](Backend& backend) {
        const Traffic traffic = backend.communicator().traffic();
        using py::literals::operator""_a;
        return py::dict("bytes_sent"_a = traffic.bytes_sent,
                        "messages_sent"_a = traffic.messages_sent, "rounds"_a = traffic.rounds,
                        "connections"_a = traffic.connections);
      });

  module.def("expect_flight_recorder", [] { Backend::is_recorded = true; });
  module.def("create_backend", &Backend::create, WithoutGil());
  module.def(
      "close_all", [] { Communicator::close_all(); }, WithoutGil());
  module.def("empty", [](const std::vector<std::int64_t>& sizes, at::ScalarType type) {
    return shared_empty(sizes, type);
  });
}

}  // namespace shoal::torch_binding
