// What shoal.launch and `shoal run` need: launchers, their stores, and the division of cores.

#include "shoal/launch.h"

#include <fcntl.h>
#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>

#include "host/api.h"
#include "rendezvous/api.h"

namespace py = pybind11;

namespace shoal::launch_binding {
namespace {

// Python ends a store with close(), not whenever its last reference goes.
class ClosableStore final : public Store {
 public:
  explicit ClosableStore(std::unique_ptr<Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { open().set(key, value); }
  std::optional<std::string> find(const std::string& key) override { return open().find(key); }
  std::optional<std::string> host() override { return open().host(); }
  void close() { store_.reset(); }

 private:
  Store& open() {
    if (!store_) throw Error(ErrorKind::invalid_argument, "the store is closed");
    return *store_;
  }

  std::unique_ptr<Store> store_;
};

// Not Ctrl-C alone: `shoal run` must obey SIGTERM while it waits for the other nodes.
void run_signal_handlers() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void define_meeting(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  py::class_<Launch>(module, "Launch")
      .def(py::init())
      .def_static("find", &Launch::find)
      .def_readwrite("launcher", &Launch::launcher)
      .def_readwrite("rank", &Launch::rank)
      .def_readwrite("size", &Launch::size)
      .def_readwrite("local_rank", &Launch::local_rank)
      .def_readwrite("local_size", &Launch::local_size)
      .def_readwrite("host", &Launch::host)
      .def_readwrite("port", &Launch::port)
      .def_property_readonly("is_on_one_host", &Launch::is_on_one_host)
      .def_property_readonly("has_agent_store",
                             [](const Launch& self) { return self.route == Launch::Route::agent; });
  py::class_<Store>(module, "Store")
      .def("set", &Store::set, without_gil)
      .def("find", &Store::find, without_gil)
      .def("host", &Store::host);
  py::class_<ClosableStore, Store>(module, "ClosableStore")
      .def("close", &ClosableStore::close, without_gil);
  module.def(
      "meet",
      [](const Launch& self, Milliseconds timeout) {
        return std::make_unique<ClosableStore>(self.meet(timeout, run_signal_handlers));
      },
      without_gil);
  module.attr("LEFT_KEY") = launch::left_key;
  // The caller owns the descriptor. None if the port is taken.
  module.def("listen", [](int port, bool loopback_only) -> std::optional<std::pair<int, int>> {
    const Descriptor listener = launch::listen_on(port, loopback_only);
    if (!listener) return std::nullopt;
    return std::pair(fcntl(listener.get(), F_DUPFD_CLOEXEC, 0), launch::port_of(listener.get()));
  });
}

void define_placement(py::module_& module) {
  using host::Affinity;
  module.def("affinity", [] {
    const Affinity affinity = Affinity::mine();
    return py::bytes(reinterpret_cast<const char*>(&affinity), sizeof affinity);
  });
  module.def("place", [](std::string_view all, int rank, std::optional<int> chosen_threads) {
    std::vector<Affinity> affinities(all.size() / sizeof(Affinity));
    std::memcpy(affinities.data(), all.data(), affinities.size() * sizeof(Affinity));
    const auto [mask, threads] =
        host::place(affinities, rank, host::allowed_cpus(), chosen_threads);
    std::vector<std::size_t> cpus;
    for (std::size_t cpu = 0; mask && cpu < mask->size(); ++cpu) {
      if ((*mask)[cpu]) cpus.push_back(cpu);
    }
    return std::pair(cpus, threads);
  });
  module.def("bind_process", [](const std::vector<std::size_t>& cpus) {
    host::CpuSet mask;
    for (const std::size_t cpu : cpus) mask.set(cpu);
    host::bind_process(mask);
  });
  module.def("threads_in_environment", &host::threads_in_environment);
  // The NUMA node of each core that this process may use, or of each that the machine has.
  module.def("numa_nodes_of_cores", [](bool allowed_only) {
    std::vector<int> nodes;
    for (const auto& core : host::cores_in(allowed_only ? host::allowed_cpus() : ~host::CpuSet())) {
      nodes.push_back(core.numa_node);
    }
    return nodes;
  });
}

}  // namespace
}  // namespace shoal::launch_binding

namespace shoal::core_binding {

void define_launch(py::module_& module) {
  launch_binding::define_meeting(module);
  launch_binding::define_placement(module);
}

}  // namespace shoal::core_binding
