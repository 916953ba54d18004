#include "host/doctor/machine.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <format>

#include "base/settings.h"
#include "shoal/error.h"

namespace shoal::doctor {
namespace {

using Problems = std::vector<host::Problem>;

std::vector<std::string> cpu_features(const std::filesystem::path& root) {
  const auto field = [&](const char* key) {
    return host::field_of(root / "proc/cpuinfo", key).value_or("");
  };
  const std::string present = std::format(" {} {} ", field("flags"), field("Features"));
  std::vector<std::string> features{"avx2",        "fma",         "f16c",     "avx512f", "avx512bw",
                                    "avx512_bf16", "avx512_fp16", "amx_bf16", "asimd",   "asimdhp",
                                    "bf16",        "sve",         "sve2"};
  std::erase_if(features,
                [&](const std::string& name) { return !present.contains(" " + name + " "); });
  return features;
}

void check_cpus(const Machine& machine, Problems& problems) {
  if (!machine.kernels.starts_with("AVX") && !machine.kernels.starts_with("NEON")) {
    problems.push_back(
        {std::format("The CPU offers neither AVX2 nor NEON, so the kernels run as {}.",
                     machine.kernels),
         "In a virtual machine, pass the host's CPU model through (QEMU: `-cpu host`)."});
  }
  if (!machine.cpu_quota) return;
  const double quota = *machine.cpu_quota;
  const auto cpus = static_cast<int>(machine.allowed_cpus);
  if (std::min(cpus, machine.threads.value_or(cpus)) > std::ceil(quota)) {
    problems.push_back(
        {std::format("The CPU quota is {:g}, but {} CPUs are visible, so torch starts more threads "
                     "than may run, and the kernel pauses them all.",
                     quota, cpus),
         std::format("Set OMP_NUM_THREADS so that ranks times threads is at most {:g}, or raise "
                     "the container's CPU limit.",
                     std::ceil(quota))});
  }
}

void check_ucx(const Machine& machine, Problems& problems) {
  if (!machine.ucx) {
    problems.push_back({std::format("Jobs cannot span nodes: {}", machine.ucx_error),
                        "Install UCX 1.13 or later, and check the UCX_* variables. A job on one "
                        "node needs neither."});
  } else if (!machine.rdma.usable.empty() && machine.rdma.problems.empty() &&
             std::ranges::none_of(machine.ucx->resources, host::is_rdma)) {
    problems.push_back(
        {std::format("UCX offers no RDMA transport, though {} is active.",
                     machine.rdma.usable.front().name),
         "Unset UCX_TLS and UCX_NET_DEVICES if they leave it out, or install a UCX with verbs "
         "support (ucx-ib on Fedora and in MLNX_OFED). `UCX_LOG_LEVEL=debug` shows the reason."});
  }
}

double switch_bandwidth(const host::Gpu& gpu) {
  const auto link = std::ranges::find(gpu.links, "switch", &host::GpuLink::peer);
  return link != gpu.links.end() ? link->gigabytes_per_second : 0;
}

// Direct links are uneven by design on some boards, but links to a switch never are.
void check_gpu(const host::Gpu& gpu, const std::vector<host::Gpu>& all, Problems& problems) {
  if (!gpu.are_links_known) return;
  for (const host::Gpu& twin : all) {
    if (twin.model != gpu.model || twin.links.empty()) continue;
    const std::string& kind = twin.links.front().kind;
    std::string what;
    if (gpu.links.empty()) {
      what = std::format("GPU {} has no {} link, unlike GPU {}.", gpu.address, kind, twin.address);
    } else if (switch_bandwidth(gpu) < switch_bandwidth(twin)) {
      what =
          std::format("GPU {} has {:g} GB/s to the {} switches, and GPU {} has {:g}.", gpu.address,
                      switch_bandwidth(gpu), kind, twin.address, switch_bandwidth(twin));
    } else {
      continue;
    }
    problems.push_back(
        {what,
         std::format("Find the links that are down with `{}`; then reset or reseat the GPU "
                     "or its bridge, or leave it out of jobs.",
                     kind == "NVLink" ? "nvidia-smi nvlink --status" : "rocm-smi --showtopo")});
    return;
  }
}

}  // namespace

Machine examine_machine(std::string_view kernels,
                        const std::function<host::UcxFacts()>& survey_ucx) {
  const std::filesystem::path root = host::system_root();
  Machine machine;
  machine.topology = host::read_topology();
  machine.cpu_features = cpu_features(root);
  machine.kernels = kernels;
  machine.allowed_cpus = host::allowed_cpus().count();
  machine.cpu_quota = host::cpu_quota(root);
  const int threads = std::atoi(environment_value("OMP_NUM_THREADS").value_or("").c_str());
  if (threads > 0) machine.threads = threads;
  machine.rdma = host::survey_rdma(root);
  try {
    machine.ucx = survey_ucx();
  } catch (const Error& error) {
    machine.ucx_error = error.message();
  }
  return machine;
}

Problems problems_of(const Machine& machine) {
  Problems problems = machine.rdma.problems;
  check_ucx(machine, problems);
  check_cpus(machine, problems);
  for (const host::Gpu& gpu : machine.topology.gpus) {
    check_gpu(gpu, machine.topology.gpus, problems);
  }
  return problems;
}

}  // namespace shoal::doctor
