// PMI-1: lines of key=value words, on a socket that the launcher has left open.

#include <fcntl.h>

#include <cstdlib>
#include <optional>

#include "base/fail.h"
#include "base/process.h"
#include "base/settings.h"
#include "rendezvous/launch/broadcast.h"
#include "rendezvous/store/socket.h"

namespace shoal::launch {
namespace {

std::string field_of(const std::string& line, const std::string& key) {
  const std::size_t at = line.find(" " + key + "=");
  if (at == std::string::npos) return "";
  const std::size_t start = at + key.size() + 2;
  return line.substr(start, line.find_first_of(" \n", start) - start);
}

bool exits_well = false;

// The launcher kills the job if a rank that has spoken ends without a goodbye. A goodbye closes the
// socket for MPI too, and MPICH says its own from an exit handler, which would die of SIGPIPE. So
// this comes after all exit handlers, and fails harmlessly if MPI was there first.
[[gnu::destructor]] void say_goodbye() try {
  if (!exits_well) return;
  const auto& launcher = per_process<std::optional<Connection>>();
  if (!launcher) return;
  const Deadline brief(Milliseconds(2000), {});
  launcher->send("cmd=finalize\n", brief);
  while (launcher->receive(1, brief) != "\n") {
  }
} catch (const Error&) {
}

}  // namespace

// "init" is left to MPI, should the program use it. The launcher answers without.
std::string broadcast_by_pmi(const Launch& launch, const std::string& text,
                             const Deadline& deadline) {
  const int number = std::atoi(environment_value("PMI_FD").value_or("-1").c_str());
  Descriptor copy(fcntl(number, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail(ErrorKind::system, "PMI_FD names no open socket");
  const Connection& launcher = per_process<std::optional<Connection>>().emplace(std::move(copy));
  on_exit([](int status, void*) { exits_well = status == 0; }, nullptr);
  const auto ask = [&](const std::string& request) {
    launcher.send(request + "\n", deadline);
    std::string line;
    while (!line.ends_with('\n')) line += launcher.receive(1, deadline);
    if (const std::string code = field_of(line, "rc"); !code.empty() && code != "0") {
      fail(ErrorKind::system, "it answered {}", line.substr(0, line.size() - 1));
    }
    return line;
  };

  const std::string entry =
      std::format("kvsname={} key=shoal-store", field_of(ask("cmd=get_my_kvsname"), "kvsname"));
  if (launch.rank == 0) ask(std::format("cmd=put {} value={}", entry, text));
  try {
    ask("cmd=barrier_in");
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::timeout) throw;
    fail(ErrorKind::timeout, "not all ranks came within {:g} s", deadline.seconds());
  }
  return launch.rank == 0 ? text : field_of(ask("cmd=get " + entry), "value");
}

}  // namespace shoal::launch
