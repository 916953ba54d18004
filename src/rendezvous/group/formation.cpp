#include "rendezvous/group/formation.h"

#include <algorithm>
#include <format>

#include "base/fail.h"
#include "base/join.h"
#include "base/log.h"
#include "base/process.h"
#include "host/placement.h"
#include "host/rdma.h"
#include "rendezvous/group/discovery.h"
#include "rendezvous/group/store_bootstrap.h"
#include "transport/ucx/library.h"

namespace shoal {
namespace {

// A firewall that drops packets should not cost the group's whole timeout.
constexpr Milliseconds longest_connect{20'000};

std::unique_ptr<shm::Node> meet_node(const Formation& formation, Bootstrap& bootstrap,
                                     std::span<const int> labels, bool crowded) {
  const shm::Rendezvous& all = formation.rendezvous;
  RankMap rank_map(all.group_name, all.rank, labels, formation.outer_ranks);
  const auto members = rank_map.members(rank_map.node());
  const auto check_health = [&](bool is_ready) {
    if (!is_ready) bootstrap.check_for_errors();
    all.check_health(is_ready);
  };
  auto met =
      shm::meet({rank_map.local_rank(all.rank), static_cast<int>(members.size()), all.group_name,
                 all.timeout, all.crowded || crowded, 0, members, check_health},
                bootstrap.store_for_node(members[0]));
  if (!met.membership) {
    fail(ErrorKind::system, "ranks {} of group \"{}\" can no longer share memory",
         join(members, ", "), all.group_name);
  }
  return std::make_unique<shm::Node>(std::move(*met.membership), std::move(rank_map));
}

// Gives all ranks a network on their routes, or none of them. Returns the lowest rank's problem,
// the same on all, or nothing.
std::string connect_nodes(const Formation& formation, Bootstrap& bootstrap, Transports& transports,
                          const std::function<ucx::Route()>& route) {
  shm::Node& node = *transports.node;
  std::unique_ptr<Network> network;
  std::string problem;
  try {
    network = std::make_unique<Network>(node, route());
  } catch (const Error& error) {
    problem = std::format("on {} ({}), {}", node.name_of(node.rank()), host::host_name(),
                          error.message());
  }
  const Contact mine = network ? network->contact() : Contact();
  std::vector<Contact> contacts;
  for (const std::string& packed :
       bootstrap.share(pack({problem, mine.address, mine.keepalive_address, transports.place}))) {
    const auto field = unpack(packed, 4);
    if (!field.at(0).empty()) return field.at(0);
    contacts.push_back({field.at(1), field.at(2), field.at(3)});
  }

  const auto last_call = [&node, find = formation.last_call](int rank) { return find(node, rank); };
  problem = network->join(std::move(contacts), last_call,
                          std::min(formation.rendezvous.timeout / 2, longest_connect), [&] {
                            bootstrap.check_for_errors();
                            formation.rendezvous.check_health(false);
                          });
  for (const std::string& of_rank : bootstrap.share(problem)) {
    if (!of_rank.empty()) return of_rank;
  }
  network->start();
  transports.network = std::move(network);
  return "";
}

ucx::Route rdma_route(const host::RdmaChoice& rdma, const host::Interface& interface) {
  if (!rdma.has_hardware) fail(ErrorKind::system, "there is no RDMA device");
  if (!rdma.problem.empty()) throw Error(ErrorKind::system, rdma.problem);
  const std::string ports = join(rdma.ports, ",");
  std::string reason = "UCX offers no RDMA transport";
  try {
    if (ucx::Context::get({true, ports})->has_rdma()) return {true, ports, interface.name};
  } catch (const Error& error) {
    reason = error.message();
  }
  for (const char* name : {"UCX_TLS", "UCX_NET_DEVICES"}) {
    if (const auto value = environment_value(name))
      reason += std::format(", with {}={}", name, *value);
  }
  fail(ErrorKind::system, "{} cannot be used ({}). `shoal doctor` shows what UCX has.", ports,
       reason);
}

// Once in a process, however many groups it forms.
void warn_of_fallback(const std::string& problem) {
  struct Warned {
    std::atomic<bool> already = false;
  };
  if (per_process<Warned>().already.exchange(true)) return;
  warn(
      std::format("this job has RDMA hardware but uses TCP, which is much slower: {}\n"
                  "SHOAL_REQUIRE_RDMA=1 makes this an error.",
                  problem));
}

// Ranks are given their own cores only once they have a group, so this looks ahead to those.
host::RdmaChoice choose_ports(const shm::Node& node) {
  host::RdmaChoice rdma = host::choose_rdma();
  if (rdma.ports.size() < 2) return rdma;
  const auto shares = host::divide(host::cores_in(host::allowed_cpus()), node.size());
  return host::choose_rdma(host::system_root(), shares.at(node.rank()).cpus);
}

// RDMA if every rank can use it, and otherwise TCP on all.
void connect_best(const Formation& formation, Bootstrap& bootstrap, Transports& transports,
                  const host::Interface& interface) {
  const shm::Rendezvous& all = formation.rendezvous;
  const host::RdmaChoice rdma = choose_ports(*transports.node);
  const std::string mine =
      pack({rdma.has_hardware ? "y" : "n", setting<bool>("SHOAL_REQUIRE_RDMA") ? "y" : "n"});
  const auto answers = bootstrap.share(mine);
  const auto any = [&](int question) {
    return std::ranges::any_of(answers,
                               [&](auto& answer) { return unpack(answer, 2)[question] == "y"; });
  };
  const bool has_hardware = any(0);
  const bool is_required = any(1);

  if (has_hardware || is_required) {
    transports.place = std::format("{}, {}", host::host_name(), join(rdma.ports, ","));
    const std::string problem = connect_nodes(formation, bootstrap, transports,
                                              [&] { return rdma_route(rdma, interface); });
    if (problem.empty()) return inform(std::format("rank {} uses {}", all.rank, rdma.description));
    if (is_required) {
      fail(ErrorKind::system, "SHOAL_REQUIRE_RDMA is set, but {}", problem);
    }
    // A sub-group's trouble is that of the job, whose rank 0 has spoken.
    if (all.rank == 0 && formation.outer_ranks.empty()) warn_of_fallback(problem);
  }

  const auto devices = environment_value("UCX_NET_DEVICES");
  transports.place =
      devices ? std::format("{}, UCX_NET_DEVICES={}", host::host_name(), *devices)
              : std::format("{}, {} on {}", host::host_name(), interface.address, interface.name);
  const std::string problem = connect_nodes(formation, bootstrap, transports,
                                            [&] { return ucx::Route{false, interface.name}; });
  if (!problem.empty()) {
    fail(ErrorKind::system,
         "group \"{}\" cannot connect its nodes: {}\nSHOAL_INTERFACES picks the interface, and "
         "firewalls must let the nodes reach each other on any port.",
         all.group_name, problem);
  }
  inform(std::format("rank {} uses TCP ({})", all.rank, transports.place));
}

Transports form_across_nodes(const Formation& formation, StoreBootstrap& bootstrap, Store& store) {
  try {
    Transports transports = form_transports(formation, bootstrap, store.host());
    bootstrap.finish();
    return transports;
  } catch (const Error& error) {
    bootstrap.abandon(error);
    throw;
  }
}

}  // namespace

Transports form_transports(const Formation& formation, Store& store) {
  const shm::Rendezvous& all = formation.rendezvous;
  while (true) {
    auto met = shm::meet(all, store);
    if (met.membership) {
      RankMap rank_map(all.group_name, all.rank, std::vector<int>(all.size), formation.outer_ranks);
      return {std::make_unique<shm::Node>(std::move(*met.membership), std::move(rank_map)), {}, ""};
    }
    try {
      StoreBootstrap bootstrap(all, store, met.discovery);
      return form_across_nodes(formation, bootstrap, store);
    } catch (const StoreBootstrap::Stale&) {
      continue;
    }
  }
}

Transports form_transports(const Formation& formation, Bootstrap& bootstrap,
                           const std::optional<std::string>& store_host) {
  const shm::Rendezvous& all = formation.rendezvous;
  const Discovery discovery = discover_nodes(bootstrap, all.rank, all.label, store_host);
  Transports transports{
      meet_node(formation, bootstrap, discovery.leaders, discovery.crowded), {}, ""};
  if (transports.node->rank_map().nodes() > 1) {
    connect_best(formation, bootstrap, transports, discovery.interface);
  }
  return transports;
}

Transports derive_transports(const Formation& formation, Bootstrap& bootstrap,
                             const Transports& parent, std::span<const int> ranks_in_parent) {
  std::vector<int> labels;
  for (const int rank : ranks_in_parent) labels.push_back(parent.node->rank_map().node_of(rank));
  Transports transports{meet_node(formation, bootstrap, labels, false), {}, parent.place};
  if (transports.node->rank_map().nodes() == 1) return transports;
  const std::string problem =
      connect_nodes(formation, bootstrap, transports, [&] { return parent.network->route(); });
  if (!problem.empty()) {
    fail(ErrorKind::system, "group \"{}\" cannot connect its nodes: {}",
         formation.rendezvous.group_name, problem);
  }
  return transports;
}

}  // namespace shoal
