// The doctor's findings as dicts, in the shape that `shoal doctor --json` prints.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "host/api.h"
#include "kernels/api.h"
#include "transport/api.h"

namespace py = pybind11;
using namespace py::literals;

namespace shoal::core_binding {
namespace {

template <class Item>
py::list list_of(const std::vector<Item>& items);

py::object or_none(const std::string& text) {
  return text.empty() ? py::none() : py::cast(text);
}

py::object or_none(int index) {
  return index < 0 ? py::none() : py::cast(index);
}

py::dict dict_of(const host::Problem& problem) {
  return py::dict("what"_a = problem.what, "fix"_a = problem.fix);
}

py::dict dict_of(const host::NumaNode& node) {
  return py::dict("index"_a = node.index, "cpus"_a = node.cpus, "bytes"_a = node.bytes);
}

py::dict dict_of(const host::Gid& gid) {
  return py::dict("index"_a = gid.index, "address"_a = gid.address, "type"_a = gid.type,
                  "interface"_a = gid.interface);
}

py::dict dict_of(const host::RdmaPort& port) {
  return py::dict("name"_a = port.name, "state"_a = port.state, "link_layer"_a = port.link_layer,
                  "gbit_per_s"_a = port.gigabits, "numa_node"_a = or_none(port.numa_node),
                  "gids"_a = list_of(port.gids));
}

py::dict dict_of(const host::GpuLink& link) {
  return py::dict("kind"_a = link.kind, "peer"_a = link.peer,
                  "gb_per_s"_a = link.gigabytes_per_second);
}

py::dict dict_of(const host::Gpu& gpu) {
  return py::dict("address"_a = gpu.address, "vendor"_a = gpu.vendor,
                  "model"_a = or_none(gpu.model), "numa_node"_a = or_none(gpu.numa_node),
                  "links"_a = gpu.are_links_known ? py::object(list_of(gpu.links)) : py::none());
}

py::dict dict_of(const host::UcxFacts& ucx) {
  return py::dict("version"_a = ucx.version, "library"_a = ucx.library,
                  "transports"_a = ucx.resources);
}

py::dict dict_of(const doctor::Machine& machine) {
  const host::RdmaSurvey& rdma = machine.rdma;
  return py::dict(
      "cpu"_a = py::dict("model"_a = or_none(machine.topology.cpu_model),
                         "cores"_a = machine.topology.cores, "features"_a = machine.cpu_features,
                         "kernels"_a = machine.kernels, "allowed"_a = machine.allowed_cpus,
                         "quota"_a = machine.cpu_quota),
      "numa_nodes"_a = list_of(machine.topology.numa_nodes),
      "ucx"_a = machine.ucx ? py::object(dict_of(*machine.ucx)) : py::none(),
      "verbs"_a = py::dict("library"_a = or_none(rdma.verbs.library),
                           "release"_a = or_none(rdma.verbs.release)),
      "rdma_ports"_a = list_of(rdma.ports),
      "locked_memory"_a = py::dict("limit_bytes"_a = rdma.locked_memory.limit,
                                   "exempt"_a = rdma.locked_memory.is_exempt),
      "gpus"_a = list_of(machine.topology.gpus),
      "problems"_a = list_of(doctor::problems_of(machine)));
}

template <class Item>
py::list list_of(const std::vector<Item>& items) {
  py::list list;
  for (const Item& item : items) list.append(dict_of(item));
  return list;
}

std::vector<doctor::Link> links_from(const std::vector<py::dict>& dicts) {
  std::vector<doctor::Link> links;
  for (const py::dict& dict : dicts) {
    doctor::Link& link = links.emplace_back();
    link.ranks = dict["ranks"].cast<decltype(link.ranks)>();
    link.nodes = dict["nodes"].cast<decltype(link.nodes)>();
    link.transports = dict["transports"].cast<decltype(link.transports)>();
    link.gigabytes_per_second = dict["gb_per_s"].cast<decltype(link.gigabytes_per_second)>();
    link.microseconds = dict["latency_us"].cast<double>();
  }
  return links;
}

}  // namespace

void define_doctor(py::module_& module) {
  module.def("examine_machine",
             [] { return dict_of(doctor::examine_machine(kernels::target_name(), ucx::survey)); });
  module.def("link_schedule",
             [](const std::vector<int>& node_of) { return doctor::link_schedule(node_of); });
  module.def("slow_links", [](const std::vector<py::dict>& links) {
    return doctor::slow_links(links_from(links));
  });
  module.def("link_problems", [](const std::vector<py::dict>& links) {
    return list_of(doctor::problems_of(links_from(links)));
  });
}

}  // namespace shoal::core_binding
