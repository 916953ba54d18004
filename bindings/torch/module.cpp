// shoal._torch

#include <pybind11/pybind11.h>
#include <torch/csrc/utils/pybind.h>

#include "../interrupt.h"
#include "../stats.h"
#include "backend/backend.h"
#include "backend/staging.h"
#include "errors.h"

namespace py = pybind11;

namespace shoal::torch_binding {

void check_python_interrupt() {
  binding::check_interrupt();
}

void run_python_signal_handlers() {
  binding::handle_deadlock();
}

void await_own_signal(const Error& error) {
  binding::await_own_signal(error);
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
  binding::note_main_thread();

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
      .def("stats",
           [](Backend& backend, bool of_group) {
             return binding::fields_of(translating_errors([&] {
               const py::gil_scoped_release released;
               Communicator& comm = backend.communicator();
               return of_group ? comm.group_stats() : comm.stats();
             }));
           })
      .def("reset_stats", [](Backend& backend) {
        translating_errors([&] { backend.communicator().reset_stats(); });
      });

  module.def("expect_flight_recorder", [] { Backend::is_recorded = true; });
  module.def("stage_in_pieces_of", [](std::size_t bytes) { Staging::piece_bytes = bytes; });
  module.def("create_backend", &Backend::create, WithoutGil());
  module.def("close_all", [] { Communicator::close_all(); }, WithoutGil());
  module.def("close_for_exit", &close_for_exit, WithoutGil());
  module.def("empty", [](const std::vector<std::int64_t>& sizes, at::ScalarType type) {
    return shared_empty(sizes, type);
  });
}

}  // namespace shoal::torch_binding
