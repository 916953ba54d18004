#include "host/rdma.h"

#include "base/join.h"

#include <algorithm>
#include <format>
#include <functional>
#include <tuple>

namespace shoal::host {
namespace {

using Ports = std::vector<RdmaPort>;

Ports those_of(Ports ports, const std::function<bool(const RdmaPort&)>& is_wanted) {
  std::erase_if(ports, std::not_fn(is_wanted));
  return ports;
}

std::string listed(const Ports& ports, const std::function<std::string(const RdmaPort&)>& text_of) {
  std::vector<std::string> texts(ports.size());
  std::ranges::transform(ports, texts.begin(), text_of);
  return join(texts, ", ");
}

Problem inactive(const Ports& ports) {
  const auto state = [](const RdmaPort& port) { return port.name + " is " + port.state; };
  const auto is_waiting = [](const RdmaPort& port) { return port.state == "INIT"; };
  return {std::format("No RDMA port is active: {}.", listed(ports, state)),
          std::ranges::any_of(ports, is_waiting)
              ? "Start a subnet manager (opensm) on the fabric: a port in INIT is waiting for one."
              : "Check the cable and the switch; for RoCE, run `ip link set INTERFACE up`."};
}

Problem inaccessible(const Ports& ports) {
  if (ports.front().device_file.empty()) {
    return {std::format("The kernel has no verbs device for {}.", listed(ports, &RdmaPort::name)),
            "Run `modprobe ib_uverbs` on the host."};
  }
  return {std::format("This process cannot open {}.", listed(ports, &RdmaPort::device_file)),
          "Docker: add `--device /dev/infiniband`. Kubernetes: request the RDMA device plugin's "
          "resource. On a host: install rdma-core, whose udev rules let all users open it."};
}

Problem without_provider(const Ports& ports, const Verbs& verbs) {
  return {verbs.library.empty()
              ? std::format("libibverbs is not installed, and {} cannot be used without it.",
                            listed(ports, &RdmaPort::name))
              : std::format("libibverbs has no provider for {}.", listed(ports, &RdmaPort::name)),
          "Install the verbs libraries where the job runs, in its image if it has one: "
          "`apt install libibverbs1 ibverbs-providers`, `dnf install libibverbs`, or MLNX_OFED's "
          "user-space packages."};
}

Problem without_gid(const Ports& ports) {
  return {std::format("RoCE has no valid GID on {}.", listed(ports, &RdmaPort::name)),
          "Give the port's network interface an IP address. A container must have that interface: "
          "use the host's network, macvlan or an SR-IOV function."};
}

// Ranks near different ports must still reach each other, so the choice is within one kind of
// fabric: the fastest port's. Much slower ports are usually for management or storage.
Ports fastest_fabric(const Ports& ports) {
  const RdmaPort best = std::ranges::max(
      ports, {}, [](const RdmaPort& port) { return std::tuple(port.gigabits, !port.is_roce()); });
  return those_of(ports, [&](const RdmaPort& port) {
    return port.link_layer == best.link_layer && 2 * port.gigabits >= best.gigabits;
  });
}

Ports nearest(const Ports& ports, const CpuSet& cpus) {
  const Ports local = those_of(ports, [&](const RdmaPort& port) {
    return port.local_cpus.none() || (port.local_cpus & cpus).any();
  });
  return local.empty() ? ports : local;
}

}  // namespace

RdmaSurvey survey_rdma(const std::filesystem::path& root) {
  RdmaSurvey survey{rdma_ports(root), find_verbs(root), locked_memory(root), {}, {}};
  if (survey.ports.empty()) return survey;

  // A condition that no remaining port meets is reported and then set aside, so that the user
  // learns of all problems at once.
  Ports remaining = survey.ports;
  const auto require = [&](const auto& condition, const auto& problem_of) {
    Ports fit = those_of(remaining, condition);
    if (fit.empty()) {
      survey.problems.push_back(problem_of(remaining));
    } else {
      remaining = std::move(fit);
    }
  };
  require(&RdmaPort::is_active, inactive);
  require(&RdmaPort::is_accessible, inaccessible);
  require([&](const RdmaPort& port) { return survey.verbs.has_provider_for(port.driver); },
          [&](const Ports& ports) { return without_provider(ports, survey.verbs); });
  require(
      [](const RdmaPort& port) {
        return !port.is_active() || !port.is_roce() || !port.gids.empty();
      },
      without_gid);
  if (survey.problems.empty()) survey.usable = std::move(remaining);
  if (const auto problem = survey.locked_memory.problem()) survey.problems.push_back(*problem);
  return survey;
}

RdmaChoice choose_rdma(const std::filesystem::path& root, const CpuSet& cpus) {
  const RdmaSurvey survey = survey_rdma(root);
  RdmaChoice choice;
  choice.has_hardware = !survey.ports.empty();
  for (const Problem& problem : survey.problems) {
    choice.problem += (choice.problem.empty() ? "" : "\n") + problem.what + " " + problem.fix;
  }
  if (survey.usable.empty()) return choice;
  const Ports ports = nearest(fastest_fabric(survey.usable), cpus);
  for (const RdmaPort& port : ports) choice.ports.push_back(port.name);
  choice.description = listed(ports, &RdmaPort::describe);
  return choice;
}

}  // namespace shoal::host
