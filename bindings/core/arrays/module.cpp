// shoal._core.arrays: what shoal.Communicator is made of.

#include <pybind11/chrono.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../../interrupt.h"
#include "../../stats.h"
#include "collectives.h"
#include "shoal/bootstrap.h"
#include "shoal/shared_buffer.h"

namespace py = pybind11;
using namespace py::literals;

namespace shoal::array_binding {
namespace {

using Timeout = std::chrono::milliseconds;

// A group on its way into an ArrayGroup, whose Python subclass the caller picks.
struct Joined {
  Communicator comm;
};

GroupOptions options_of(std::string name, Timeout timeout) {
  GroupOptions options;
  options.name = std::move(name);
  options.timeout = timeout;
  options.check_interrupt = binding::check_interrupt;
  options.on_deadlock = binding::handle_deadlock;
  return options;
}

Joined join_store(Store& store, int rank, int size, std::string name, Timeout timeout) {
  return {Communicator(store, rank, size, options_of(std::move(name), timeout))};
}

Joined join_folder(const std::string& folder, int rank, int size, std::string name,
                   Timeout timeout) {
  FileStore store(folder);
  return join_store(store, rank, size, std::move(name), timeout);
}

Joined join_all_gather(const py::function& function, int rank, int size, std::string name,
                       Timeout timeout) {
  const auto all_gather = [&](const std::string& mine) {
    const py::gil_scoped_acquire gil;
    std::vector<std::string> all;
    for (const py::handle item : function(py::bytes(mine))) {
      all.emplace_back(py::bytes(py::reinterpret_borrow<py::object>(item)));
    }
    return all;
  };
  return {form_group(all_gather, rank, size, options_of(std::move(name), timeout))};
}

std::optional<Joined> split(ArrayGroup& group, int color, int key, const std::string& name) {
  auto child = group.comm().split(color, key, name);
  return child ? std::optional(Joined{std::move(*child)}) : std::nullopt;
}

py::dict stats(ArrayGroup& group, bool of_group) {
  return binding::fields_of([&] {
    const WithoutGil released;
    return of_group ? group.comm().group_stats() : group.comm().stats();
  }());
}

// A method of the Communicator as one of its ArrayGroup.
template <class Result, class... Args>
auto forwarding(Result (Communicator::*method)(Args...) const) {
  return [method](ArrayGroup& group, Args... args) { return (group.comm().*method)(args...); };
}

void define_group(py::module_& module) {
  const py::call_guard<WithoutGil> without_gil;
  const py::class_<Joined> joined(module, "Joined");
  module.def("join_store", join_store, without_gil)
      .def("join_folder", join_folder, without_gil)
      .def("join_all_gather", join_all_gather, without_gil)
      .def("split", split, without_gil)
      .def("stats", stats)
      .def("close_all", [] { Communicator::close_all(); }, without_gil);

  const py::arg array("array");
  const py::arg_v source = "source"_a = py::none();
  const py::arg_v tag = "tag"_a = 0;
  const py::kw_only named;
  py::class_<ArrayGroup> group(module, "Group");
  group.def(py::init([](Joined& from) { return new ArrayGroup(std::move(from.comm)); }))
      .def_property_readonly("rank", forwarding(&Communicator::rank))
      .def_property_readonly("size", forwarding(&Communicator::size))
      .def_property_readonly("nodes", forwarding(&Communicator::nodes))
      .def("node_of", forwarding(&Communicator::node_of), "rank"_a)
      .def("transport_to", forwarding(&Communicator::transport_to), "rank"_a)
      .def(
          "reset_stats", [](ArrayGroup& self) { self.comm().reset_stats(); },
          "Starts this rank's stats() again from zero.")
      .def("send", &ArrayGroup::send, array, "destination"_a, named, tag,
           "Returns when a receive of the same type and count has accepted the message.")
      .def("recv", &ArrayGroup::recv, array, source, named, tag,
           "Receives from `source`, or from any rank. Returns the sender's rank.")
      .def("isend", &ArrayGroup::isend, array, "destination"_a, named, tag)
      .def("irecv", &ArrayGroup::irecv, array, source, named, tag)
      .def(
          "abort", [](ArrayGroup& self, const std::string& reason) { self.comm().abort(reason); },
          "reason"_a, "Fails the group on all ranks, ending every wait.")
      .def("close", &ArrayGroup::close, "Leaves the group. Unfinished calls get 10 s to finish.");
  define_collectives(group);
}

void define_work(py::module_& module) {
  py::class_<Pending, std::shared_ptr<Pending>>(module, "Work", "An asynchronous call.")
      .def("done", &Pending::done, "Whether the call has ended, well or badly.")
      .def(
          "wait",
          [](Pending& self, std::optional<double> seconds) {
            if (!seconds) return self.wait(std::nullopt);
            // Also keeps infinity and NaN from the cast.
            const double bounded = *seconds > 0 ? std::min(*seconds, 1e9) : 0;
            return self.wait(std::chrono::ceil<Timeout>(std::chrono::duration<double>(bounded)));
          },
          "timeout"_a = py::none(),
          "Raises the call's error, if it has one. Returns False if `timeout` seconds pass first, "
          "and the call then goes on.")
      .def_property_readonly(
          "source",
          [](Pending& self) {
            return self.done() && self.source() >= 0 ? std::optional(self.source()) : std::nullopt;
          },
          "The rank that a finished receive got its message from.");
}

// An invalid argument is both an Error and a ValueError.
void define_argument_error(py::module_& core) {
  static const py::handle type =
      py::exception<Error>(core, "ArgumentError",
                           py::make_tuple(core.attr("Error"), py::handle(PyExc_ValueError)))
          .release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      try {
        binding::await_own_signal(error);
      } catch (py::error_already_set& interrupt) {
        return interrupt.restore();
      }
      if (error.kind() != ErrorKind::invalid_argument) throw;
      py::set_error(type, error.what());
    }
  });
}

}  // namespace
}  // namespace shoal::array_binding

namespace shoal::core_binding {

void define_arrays(py::module_& core) {
  binding::note_main_thread();
  array_binding::define_argument_error(core);
  py::module_ module = core.def_submodule("arrays");
  array_binding::define_work(module);
  array_binding::define_group(module);
  py::class_<SharedBuffer>(module, "SharedBuffer", py::buffer_protocol())
      .def(py::init<std::size_t>())
      .def_buffer([](SharedBuffer& buffer) {
        return py::buffer_info(reinterpret_cast<std::uint8_t*>(buffer.data()),
                               static_cast<py::ssize_t>(buffer.size()));
      });
}

}  // namespace shoal::core_binding
