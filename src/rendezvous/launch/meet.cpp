// Launch::meet(): where rank 0 listens, and how the others learn of it.

#include <fcntl.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <format>

#include "base/fail.h"
#include "base/join.h"
#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"
#include "host/interfaces.h"
#include "rendezvous/launch/broadcast.h"
#include "rendezvous/store/socket.h"
#include "rendezvous/store/store_client.h"
#include "rendezvous/store/store_server.h"
#include "shoal/launch.h"

namespace shoal {
namespace launch {
namespace {

using Route = Launch::Route;

// Several, in case one is taken. They lie below the ports of Kubernetes' services and of outgoing
// connections.
std::vector<int> derived_ports(const std::string& job) {
  std::vector<int> ports;
  for (int seed = 0; seed < 4; ++seed) {
    ports.push_back(20000 + static_cast<int>(XXH64(job.data(), job.size(), seed) % 9000));
  }
  return ports;
}

std::unique_ptr<Store> meet_at_known_host(const Launch& launch, const Deadline& deadline) {
  if (launch.host.empty()) {
    fail(ErrorKind::invalid_argument,
         "this is rank {} of {} ({}), but nothing says where rank 0 is. Set MASTER_ADDR.",
         launch.rank, launch.size, launch.launcher);
  }
  StoreAddresses where{{launch.host}, {launch.port}, launch.job};
  if (launch.route == Route::derived) where.ports = derived_ports(launch.job);
  if (launch.route == Route::agent) return join_store(launch, where, deadline);

  if (launch.is_on_one_host()) where.hosts = {loopback};
  if (launch.rank != 0) return join_store(launch, where, deadline);
  for (const int port : where.ports) {
    if (Descriptor listener = listen_on(port, launch.is_on_one_host())) {
      return keep_store(std::move(listener), launch.job, launch.size, deadline);
    }
  }
  // The program has called init_process_group, whose store will do.
  if (launch.route == Route::address && is_listening_on(launch.port)) {
    return join_store(launch, where, deadline);
  }
  fail(ErrorKind::system,
       "rank 0 cannot listen on port {} of {}: another program or job has it. MASTER_ADDR and "
       "MASTER_PORT choose another.",
       join(where.ports, " or "), host::host_name());
}

// "secret,port,address,address..."
std::string announcement_of(const Launch& launch, const Descriptor& listener) {
  std::string text = std::format("{:x}{:x},{}", random_id(), random_id(), port_of(listener.get()));
  if (launch.is_on_one_host()) return std::format("{},{}", text, loopback);
  const std::size_t bare = text.size();
  for (const auto& one :
       host::pick_interfaces(host::interfaces(), setting<Names>("SHOAL_INTERFACES"))) {
    // Loopback comes last, and is offered only by a machine that has nothing else.
    if (one.is_loopback && text.size() > bare) break;
    if (text.size() + 1 + one.address.size() <= longest_broadcast) text += "," + one.address;
  }
  return text;
}

// The launcher is asked once. Rank 0 keeps its port for later meetings.
std::unique_ptr<Store> meet_through_launcher(const Launch& launch, const Deadline& deadline) {
  struct Announced {
    Descriptor listener;
    std::optional<StoreAddresses> where;
  };
  Announced& announced = per_process<Announced>();
  if (!announced.where) {
    std::string text;
    if (launch.rank == 0) {
      announced.listener = listen_on(0, launch.is_on_one_host());
      text = announcement_of(launch, announced.listener);
    }
    try {
      const auto broadcast = launch.route == Route::pmi ? broadcast_by_pmi : broadcast_by_pmix;
      announced.where = parse_announcement(broadcast(launch, text, deadline));
    } catch (const Error& error) {
      fail(error.kind(),
           "rank {} (on {}) could not share rank 0's address through {}'s launcher: {}. With "
           "MASTER_ADDR set to rank 0's host, the launcher is not asked.",
           launch.rank, host::host_name(), launch.launcher, error.message());
    }
  }
  if (launch.rank != 0) return join_store(launch, *announced.where, deadline);
  return keep_store(Descriptor(fcntl(announced.listener.get(), F_DUPFD_CLOEXEC, 0)),
                    announced.where->job, launch.size, deadline);
}

}  // namespace
}  // namespace launch

std::unique_ptr<Store> Launch::meet(Milliseconds timeout,
                                    std::function<void()> check_interrupt) const {
  const launch::Deadline deadline(timeout, std::move(check_interrupt));
  if (size == 1) return launch::keep_store({}, job, size, deadline);
  return route == Route::pmi || route == Route::pmix
             ? launch::meet_through_launcher(*this, deadline)
             : launch::meet_at_known_host(*this, deadline);
}

}  // namespace shoal
