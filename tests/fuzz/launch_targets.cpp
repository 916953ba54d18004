// What launchers and the job's store tell a rank.

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <sstream>
#include <thread>

#include "base/settings.h"
#include "host/interfaces.h"
#include "host/placement.h"
#include "rendezvous/group/discovery.h"
#include "rendezvous/launch/broadcast.h"
#include "rendezvous/launch/slurm.h"
#include "rendezvous/store/protocol.h"
#include "rendezvous/store/socket.h"
#include "rendezvous/store/store_client.h"
#include "rendezvous/store/store_server.h"
#include "target.h"

namespace shoal::fuzz {
namespace {

using namespace launch;

Deadline ample() {
  return {Milliseconds(5000), {}};
}

// Says all of `bytes`, and then no more.
void say_last(const Descriptor& socket, const std::string& bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(socket.get(), SHUT_WR);
}

FUZZ(slurm) {
  const std::string host = first_host(input);
  require(host.find_first_of(",[]") == std::string::npos, "the host is one name");
  for (const int node : {0, 1, 7, 65536}) {
    require(tasks_on_node(input, node).value_or(1) >= 1, "a node has tasks");
  }
}

// Lines of NAME=VALUE.
FUZZ(environment) {
  std::vector<std::string> lines;
  std::istringstream text(input);
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  std::vector<char*> entries;
  for (std::string& line : lines) entries.push_back(line.data());
  entries.push_back(nullptr);
  char** const real = std::exchange(environ, entries.data());

  attempt([] {
    const Launch job = Launch::find();
    require(job.rank >= 0 && job.rank < job.size && job.size <= 65536, "the rank is in the job");
    require(job.local_rank >= 0 && job.local_size >= 1, "the host has ranks");
    require(job.port >= 0 && job.port < 65536, "the port is one");
  });
  attempt([] { require(split_label(5, 7) >= 0, "the node is one"); });
  for (const KnownSetting& known : known_settings()) attempt([&] { read_setting(known.name); });
  attempt([] { require(host::threads_in_environment().value_or(1) >= 1, "there are threads"); });
  attempt([] {
    const std::vector<host::Interface> all{
        {"eth1", "10.0.0.7", 24}, {"eth10", "fd00::7", 64}, {"lo", "127.0.0.1", 8, true}};
    const auto list = setting<Names>("SHOAL_INTERFACES");
    const auto picked = host::pick_interfaces(all, list);
    require(!picked.empty() && picked.size() <= all.size(), "each is picked once at most");
    for (const std::string& item : list) (void)picked[0].is_beside(item);
  });
  environ = real;
}

FUZZ(pmi) {
  std::array<int, 2> ends{};
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
  const Descriptor ours(ends[0]);
  const Descriptor launchers(ends[1]);
  say_last(launchers, input);
  setenv("PMI_FD", std::to_string(ours.get()).c_str(), 1);
  Launch second;
  second.rank = 1;
  const StoreAddresses where = parse_announcement(broadcast_by_pmi(second, "", ample()));
  require(!where.hosts.empty() && where.ports[0] > 0 && where.ports[0] < 65536,
          "there is a place to try");
}

// A stranger says the input in the lobby, and then rank 1 says it to the store.
FUZZ(store_server) {
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const sockaddr address{AF_UNIX, "\0store"};
  require(bind(listener.get(), &address, sizeof address) == 0 && listen(listener.get(), 2) == 0,
          "it listens");
  const auto call = [&](const std::string& bytes) {
    Descriptor caller(socket(AF_UNIX, SOCK_STREAM, 0));
    require(connect(caller.get(), &address, sizeof address) == 0, "it connects");
    send(caller.get(), bytes.data(), bytes.size(), 0);
    return caller;
  };
  const Descriptor stranger = call(input);
  const Descriptor member = call(wire::check(wire::greeting_of("job") + "2 1"));
  std::unique_ptr<Store> store;
  attempt([&] { store = keep_store(std::move(listener), "job", 2, ample()); });
  require(store != nullptr, "a stranger does not spoil the meeting");
  say_last(member, input);
}

// The input is all that the server says.
FUZZ(store_client) {
  static const Descriptor listener = listen_on(0, true);
  const std::jthread server([&] {
    (void)ample().await(listener.get(), POLLIN);
    const Descriptor client(accept(listener.get(), nullptr, nullptr));
    say_last(client, input);
    for (char byte = 0; recv(client.get(), &byte, 1, 0) > 0;) {
    }
  });
  Launch job;
  job.rank = 1;
  job.size = 2;
  const auto store =
      join_store(job, {{loopback}, {port_of(listener.get())}, "job"}, {Milliseconds(0), {}});
  require(input.starts_with("wa") || input.starts_with('\1'), "the rank was admitted");
  require(store->find("key").value_or("").size() < input.size(), "the value was sent");
}

}  // namespace
}  // namespace shoal::fuzz
