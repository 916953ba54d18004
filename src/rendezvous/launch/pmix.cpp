// The few calls of PMIx that a broadcast needs. The library is the launcher's own, loaded at run
// time. The PMIx standard fixes the ABI, so the headers of any version serve.

#include <dlfcn.h>
#include <pmix.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "base/descriptor.h"
#include "base/fail.h"
#include "base/process.h"
#include "base/settings.h"
#include "host/system_files.h"
#include "rendezvous/launch/broadcast.h"
#include "rendezvous/store/socket.h"

namespace shoal::launch {
namespace {

// A function of <pmix.h>, as Library::call takes it.
#define SHOAL_PMIX(name) std::type_identity<decltype(name)>(), #name

constexpr const char* store_key = "shoal.store";

// The files with "pmix" in their names that this process or its ancestors have loaded. Among those
// is the launcher, whose library may be in no search path.
std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  for (std::string process = "self"; process != "0";) {
    const std::filesystem::path folder = "/proc/" + process;
    std::ifstream maps(folder / "maps");
    for (std::string line; std::getline(maps, line);) {
      const std::string name = line.substr(line.rfind('/') + 1);
      if (name.starts_with("libpmix") || name.starts_with("mca_pmix_pmix")) {
        paths.push_back(line.substr(line.find('/')));
      }
    }
    process = paths.empty() ? host::field_of(folder / "status", "PPid").value_or("0") : "0";
  }
  return paths;
}

class Library {
 public:
  Library() {
    std::vector<std::string> paths = loaded_libraries();
    paths.emplace_back("libpmix.so.2");
    for (const std::string& path : paths) {
      // Its plugins look for its symbols among the global ones.
      handle_ = dlopen(path.c_str(), RTLD_LAZY | RTLD_GLOBAL);
      // Open MPI 4 renames the functions of the copy that it has built in.
      for (const char* prefix : {"", "OPAL_MCA_PMIX3X_"}) {
        prefix_ = prefix;
        if (handle_ != nullptr && find("PMIx_Init") != nullptr) return;
      }
    }
    fail(ErrorKind::system, "libpmix.so.2 was not found");
  }

  template <class Function>
  void call(std::type_identity<Function>, const char* name, auto... arguments) const {
    if (const pmix_status_t status = reinterpret_cast<Function*>(find(name))(arguments...)) {
      fail(ErrorKind::system, "{} failed with status {}", name, status);
    }
  }

  [[nodiscard]] bool is_in_use() const {
    return reinterpret_cast<decltype(&PMIx_Initialized)>(find("PMIx_Initialized"))() != 0;
  }

 private:
  void* find(const char* name) const { return dlsym(handle_, (prefix_ + name).c_str()); }

  void* handle_ = nullptr;
  std::string prefix_;
};

std::string broadcast(const Library& pmix, int rank, std::string text) {
  pmix_proc_t process{};
  pmix.call(SHOAL_PMIX(PMIx_Init), &process, nullptr, 0);
  if (rank == 0) {
    pmix_value_t value{.type = PMIX_STRING, .data = {.string = text.data()}};
    pmix.call(SHOAL_PMIX(PMIx_Put), PMIX_GLOBAL, store_key, &value);
    pmix.call(SHOAL_PMIX(PMIx_Commit));
  }
  const pmix_info_t collect{PMIX_COLLECT_DATA, 0, {.type = PMIX_BOOL, .data = {.flag = true}}};
  pmix.call(SHOAL_PMIX(PMIx_Fence), nullptr, 0, &collect, 1);
  if (rank != 0) {
    process.rank = 0;
    pmix_value_t* value = nullptr;
    pmix.call(SHOAL_PMIX(PMIx_Get), &process, store_key, nullptr, 0, &value);
    text = value->data.string;
    std::free(value->data.string);
    std::free(value);
  }
  return text;
}

[[noreturn]] void give_up(const Deadline& deadline) {
  fail(ErrorKind::timeout, "not all ranks came within {:g} s", deadline.seconds());
}

// mpirun fails a rank that ends without this. PMIx counts its users, but cannot be started again
// once the last has gone, and MPI_Init may yet want it. So this waits until the exit.
void finalize(int status, void* /*unused*/) try {
  const auto& pmix = per_process<std::optional<Library>>();
  if (status == 0 && pmix) pmix->call(SHOAL_PMIX(PMIx_Finalize), nullptr, 0);
} catch (const Error&) {
}

// The library's calls see neither a timeout nor Ctrl-C, so the thread can be left behind.
std::string broadcast_on_thread(const Library& pmix, int rank, const std::string& text,
                                const Deadline& deadline) {
  std::packaged_task task(broadcast);
  auto result = task.get_future();
  std::thread(std::move(task), pmix, rank, text).detach();
  while (result.wait_for(health_check_interval) != std::future_status::ready) {
    deadline.renewed({}).await({});
    if (deadline.is_over()) give_up(deadline);
  }
  std::string answer = result.get();
  per_process<std::optional<Library>>() = pmix;
  on_exit(finalize, nullptr);
  return answer;
}

// A child that speaks for this rank. It stays connected until the rank exits, since the launcher's
// next fence often hangs once a rank has left and come back.
class Proxy {
 public:
  Proxy(const Library& pmix, int rank, const std::string& text) {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      fail_system("make a pair of sockets");
    }
    Descriptor ours(ends[0]);
    const Descriptor theirs(ends[1]);
    pid_ = fork();
    if (pid_ < 0) fail_system("start a process");
    if (pid_ == 0) {
      ours = {};
      serve(pmix, rank, text, theirs.get());
    }
    line_.emplace(std::move(ours));
  }
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  ~Proxy() {
    if (waitpid(pid_, nullptr, WNOHANG) != 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }

  [[nodiscard]] std::string answer(const Deadline& deadline) const {
    std::string text;
    while (!text.ends_with('\n')) text += line_->receive(1, deadline);
    std::string rest = text.substr(1, text.size() - 2);
    if (text[0] == '-') fail(ErrorKind::system, "{}", rest);
    return rest;
  }

  void dismiss() const {
    const Deadline brief(Milliseconds(5000), {});
    line_->send("\n", brief);
    (void)line_->receive(1, brief);
  }

 private:
  // Answers with a line: "+" and the text, or "-" and an error. Any byte then means goodbye.
  [[noreturn]] static void serve(const Library& pmix, int rank, const std::string& text,
                                 int line) noexcept {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, nullptr);
    // The rank's peers must see its sockets close when it closes them.
    close_range(3, line - 1, 0);
    close_range(line + 1, ~0U, 0);
    const auto say = [&](const std::string& words) { dprintf(line, "%s\n", words.c_str()); };
    try {
      say("+" + broadcast(pmix, rank, text));
      char goodbye = 0;
      if (recv(line, &goodbye, 1, 0) == 1) pmix.call(SHOAL_PMIX(PMIx_Finalize), nullptr, 0);
      say("");
    } catch (const Error& error) {
      say(std::format("-{}", error.message()));
    }
    _exit(0);
  }

  pid_t pid_ = 0;
  std::optional<Connection> line_;
};

void dismiss_proxy(int status, void* /*unused*/) try {
  const auto proxy = std::move(per_process<std::unique_ptr<Proxy>>());
  if (status == 0 && proxy) proxy->dismiss();
} catch (const Error&) {
}

std::string broadcast_by_proxy(const Library& pmix, int rank, const std::string& text,
                               const Deadline& deadline) try {
  auto proxy = std::make_unique<Proxy>(pmix, rank, text);
  std::string answer = proxy->answer(deadline);
  per_process<std::unique_ptr<Proxy>>() = std::move(proxy);
  on_exit(dismiss_proxy, nullptr);
  return answer;
} catch (const Error& error) {
  if (error.kind() == ErrorKind::timeout) give_up(deadline);
  throw;
}

}  // namespace

// Open MPI 5's MPI_Init fails unless it is the first in its process to start PMIx. A proxy keeps
// the pages that the rank had when it was forked, so a program can say that it needs none.
std::string broadcast_by_pmix(const Launch& launch, const std::string& text,
                              const Deadline& deadline) {
  const Library pmix;
  const bool has_mpi =
      launch.may_load_mpi || dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD) != nullptr;
  const bool needs_proxy = has_mpi && environment_value("PRTE_LAUNCHED") && !pmix.is_in_use();
  const auto way = needs_proxy ? broadcast_by_proxy : broadcast_on_thread;
  return way(pmix, launch.rank, text, deadline);
}

}  // namespace shoal::launch
