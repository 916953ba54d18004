// The few calls of PMIx that a broadcast needs. The library is the launcher's own, loaded at run
// time, so its types are declared here as the PMIx standard's ABI fixes them.

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <future>
#include <optional>
#include <thread>
#include <vector>

#include "base/fail.h"
#include "base/process.h"
#include "host/system_files.h"
#include "launch/broadcast.h"

namespace shoal::launch {
namespace {

struct Process {
  std::array<char, 256> job;
  std::uint32_t rank;
};

struct Value {
  static constexpr std::uint16_t boolean_type = 1;
  static constexpr std::uint16_t string_type = 3;

  std::uint16_t type;
  union {
    bool flag;
    const char* string;
    std::array<void*, 3> largest;
  };
};

struct Info {
  char key[512];
  std::uint32_t flags;
  Value value;
};

constexpr std::size_t none = 0;
constexpr std::uint8_t global_scope = 3;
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

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    if (const int status = reinterpret_cast<int (*)(Arguments...)>(find(name))(arguments...)) {
      fail(ErrorKind::system, "{} failed with status {}", name, status);
    }
  }

 private:
  void* find(const char* name) const { return dlsym(handle_, (prefix_ + name).c_str()); }

  void* handle_ = nullptr;
  std::string prefix_;
};

// mpirun fails a rank that ends without this. PMIx counts its users, but cannot be started again
// once the last has gone, and MPI_Init may yet want it. So this waits until the exit.
void finalize(int status, void* /*unused*/) try {
  const auto& pmix = per_process<std::optional<Library>>();
  if (status == 0 && pmix) pmix->call("PMIx_Finalize", nullptr, none);
} catch (const Error&) {
}

std::string broadcast(int rank, std::string text) {
  const Library pmix;
  Process process{};
  pmix.call("PMIx_Init", &process, nullptr, none);
  if (rank == 0) {
    Value value{Value::string_type, {}};
    value.string = text.c_str();
    pmix.call("PMIx_Put", global_scope, store_key, &value);
    pmix.call("PMIx_Commit");
  }
  const Info collect{"pmix.collect", 0, {Value::boolean_type, {true}}};
  pmix.call("PMIx_Fence", nullptr, none, &collect, std::size_t{1});
  if (rank != 0) {
    process.rank = 0;
    Value* value = nullptr;
    pmix.call("PMIx_Get", &process, store_key, nullptr, none, &value);
    text = value->string;
    std::free(const_cast<char*>(value->string));
    std::free(value);
  }
  per_process<std::optional<Library>>() = pmix;
  on_exit(finalize, nullptr);
  return text;
}

}  // namespace

// The library's calls see neither a timeout nor Ctrl-C, so they get a thread that can be left
// behind.
std::string broadcast_by_pmix(int rank, const std::string& text, const Patience& patience) {
  std::packaged_task task(broadcast);
  auto result = task.get_future();
  std::thread(std::move(task), rank, text).detach();
  while (result.wait_for(patrol_interval) != std::future_status::ready) {
    patience.renewed({}).await({});
    if (patience.is_over()) {
      fail(ErrorKind::timeout, "not all ranks came within {:g} s", patience.seconds());
    }
  }
  return result.get();
}

}  // namespace shoal::launch
