#include "host/topology.h"

#include <hwloc.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <string_view>

#include "base/fail.h"

namespace shoal::host {
namespace {

using Tree = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

Tree load_tree(bool with_devices) {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) fail_system("start hwloc");
  Tree tree(raw, hwloc_topology_destroy);
  // These plugins tell nothing more. The first connects to X displays, and can hang there.
  for (const char* plugin : {"gl", "opencl"}) {
    hwloc_topology_set_components(raw, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, plugin);
  }
  if (with_devices) {
    hwloc_topology_set_io_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_ALL);
  } else {
    // It would move this thread to each CPU in turn, to learn what Linux knows.
    hwloc_topology_set_components(raw, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
  }
  if (hwloc_topology_load(raw) != 0) fail_system("read the machine's topology with hwloc");
  return tree;
}

std::vector<hwloc_obj_t> objects_of(const Tree& tree, hwloc_obj_type_t type) {
  std::vector<hwloc_obj_t> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(tree.get(), type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

std::string info_of(hwloc_obj_t object, const char* name) {
  const char* value = hwloc_obj_get_info_by_name(object, name);
  return value != nullptr ? value : "";
}

std::string cpus_of(hwloc_obj_t object) {
  char* text = nullptr;
  if (hwloc_bitmap_list_asprintf(&text, object->cpuset) < 0) fail_system("list CPUs");
  return std::unique_ptr<char, decltype(&std::free)>(text, std::free).get();
}

std::string address_of(hwloc_obj_t device) {
  const auto& pci = device->attr->pcidev;
  return std::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func);
}

// Empty for any other device, such as a server's console adapter.
std::string gpu_vendor_of(hwloc_obj_t device) {
  constexpr unsigned display = 0x03;
  constexpr unsigned accelerator = 0x12;
  static const std::map<unsigned, std::string> vendors{
      {0x10de, "NVIDIA"}, {0x1002, "AMD"}, {0x8086, "Intel"}};
  const unsigned kind = device->attr->pcidev.class_id >> 8;
  const auto vendor = vendors.find(device->attr->pcidev.vendor_id);
  if (vendor == vendors.end()) return "";
  return kind == display || (kind == accelerator && vendor->second == "AMD") ? vendor->second : "";
}

// A matrix of links has a row for each GPU's handle, which is a child of its PCI device, and for
// each switch or CPU that links lead to.
std::string peer_name(hwloc_obj_t object) {
  if (object->type == HWLOC_OBJ_PCI_DEVICE) return "switch";
  const bool is_gpu = object->parent != nullptr && object->parent->type == HWLOC_OBJ_PCI_DEVICE;
  return is_gpu ? address_of(object->parent) : "CPU";
}

void add_links(const Tree& tree, hwloc_obj_t handle, const std::string& kind, Gpu& gpu) {
  unsigned count = 1;
  hwloc_distances_s* matrix = nullptr;
  hwloc_distances_get_by_name(tree.get(), (kind + "Bandwidth").c_str(), &count, &matrix, 0);
  if (matrix == nullptr) return;
  std::map<std::string, hwloc_uint64_t> megabytes_to;
  const int row = hwloc_distances_obj_index(matrix, handle);
  for (unsigned column = 0; row >= 0 && column < matrix->nbobjs; ++column) {
    const hwloc_uint64_t megabytes = matrix->values[row * matrix->nbobjs + column];
    if (megabytes > 0 && matrix->objs[column] != handle) {
      megabytes_to[peer_name(matrix->objs[column])] += megabytes;
    }
  }
  hwloc_distances_release(tree.get(), matrix);
  for (const auto& [peer, megabytes] : megabytes_to) {
    gpu.links.push_back({kind, peer, static_cast<double>(megabytes) / 1000});
  }
}

Gpu read_gpu(const Tree& tree, hwloc_obj_t device) {
  Gpu gpu;
  gpu.address = address_of(device);
  gpu.vendor = gpu_vendor_of(device);
  gpu.model = info_of(device, "PCIDevice");
  const hwloc_const_nodeset_t near = hwloc_get_non_io_ancestor_obj(tree.get(), device)->nodeset;
  if (hwloc_bitmap_weight(near) == 1) gpu.numa_node = hwloc_bitmap_first(near);
  for (hwloc_obj_t handle = device->io_first_child; handle != nullptr;
       handle = handle->next_sibling) {
    const std::string_view name = handle->name != nullptr ? handle->name : "";
    if (!name.starts_with("nvml") && !name.starts_with("rsmi")) continue;
    if (const std::string model = info_of(handle, "GPUModel"); !model.empty()) gpu.model = model;
    gpu.are_links_known = true;
    add_links(tree, handle, name.starts_with("nvml") ? "NVLink" : "XGMI", gpu);
  }
  return gpu;
}

}  // namespace

Topology read_topology() {
  const Tree tree = load_tree(true);
  Topology topology;
  for (hwloc_obj_t package : objects_of(tree, HWLOC_OBJ_PACKAGE)) {
    topology.cpu_model = info_of(package, "CPUModel");
  }
  topology.cores = static_cast<int>(objects_of(tree, HWLOC_OBJ_CORE).size());
  for (hwloc_obj_t node : objects_of(tree, HWLOC_OBJ_NUMANODE)) {
    topology.numa_nodes.push_back(
        {static_cast<int>(node->os_index), cpus_of(node), node->attr->numanode.local_memory});
  }
  for (hwloc_obj_t device : objects_of(tree, HWLOC_OBJ_PCI_DEVICE)) {
    if (!gpu_vendor_of(device).empty()) topology.gpus.push_back(read_gpu(tree, device));
  }
  return topology;
}

std::vector<Core> cores_in(const CpuSet& mask) {
  const Tree tree = load_tree(false);
  std::vector<Core> cores;
  hwloc_obj_t last = nullptr;
  for (hwloc_obj_t cpu : objects_of(tree, HWLOC_OBJ_PU)) {
    if (cpu->os_index >= mask.size() || !mask[cpu->os_index]) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(tree.get(), HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || core != last) cores.push_back({{}, hwloc_bitmap_first(cpu->nodeset)});
    cores.back().cpus.set(cpu->os_index);
    last = core;
  }
  // Some sandboxes describe other CPUs than those that they grant.
  if (cores.empty()) cores.push_back({mask, 0});
  return cores;
}

}  // namespace shoal::host
