#include "transport/ucx/library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "base/fail.h"
#include "base/process.h"
#include "base/settings.h"
#include "transport/ucx/defaults.h"

namespace shoal::ucx {
namespace {

// While any context lives, UCX has a thread that accepts connections. A forked child lacks it.
std::atomic<int> living_contexts = 0;
std::atomic<std::uint64_t> depth_of_contexts = 0;

Variables variables_for(const Route& route) {
  Variables variables{{"UCX_TLS", route.rdma ? "ib" : "tcp"},
                      {"UCX_NET_DEVICES", route.devices},
                      // Otherwise a host that drops packets blocks the caller for minutes.
                      {"UCX_TCP_CONN_NB", "y"},
                      // Silence is for the group's timeout to judge.
                      {"UCX_TCP_KEEPIDLE", "inf"},
                      // A chunk and its header in one system call. The default is 8 KiB.
                      {"UCX_TCP_TX_SEG_SIZE", "257K"},
                      {"UCX_TCP_RX_SEG_SIZE", "257K"}};
  // UCX 1.13 aborts the process if it times out on a peer that has never answered.
  if (route.rdma) variables.emplace_back("UCX_UD_TIMEOUT", "86400s");
  // Over TCP, a rendezvous adds a round trip and saves no copy.
  if (!route.rdma) variables.emplace_back("UCX_RNDV_THRESH", "inf");
  return variables;
}

thread_local std::string logged_error;

// Every rank would print the same lines, even of troubles that Shoal then works round.
ucs_log_func_rc_t keep_error(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                             ucs_log_level_t level, const ucs_log_component_config_t* /*config*/,
                             const char* format, va_list arguments) {
  if (level != UCS_LOG_LEVEL_ERROR) return UCS_LOG_FUNC_RC_CONTINUE;
  logged_error = printed([&](FILE* file) { std::vfprintf(file, format, arguments); });
  return UCS_LOG_FUNC_RC_STOP;
}

Library load() {
  const bool user_wants_log = environment_value("UCX_LOG_LEVEL").has_value();
  // Left alone, UCX takes over the handlers of SIGSEGV and SIGHUP, and logs to standard output.
  const Defaults defaults({{"UCX_ERROR_SIGNALS", ""},
                           {"UCX_DEBUG_SIGNO", "0"},
                           {"UCX_LOG_FILE", "stderr"},
                           {"UCX_LOG_LEVEL", "error"}});
  const auto name = setting<std::string>("SHOAL_UCX_LIBRARY");
  void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(ErrorKind::system,
         "a group that spans nodes needs UCX, which cannot be loaded: {}. Install it (libucx0 on "
         "Debian and Ubuntu, ucx on conda-forge), or set SHOAL_UCX_LIBRARY to its libucp.so.0.",
         dlerror());
  }
  const auto find = [&](const char* symbol) {
    void* found = dlsym(handle, symbol);
    if (found == nullptr) {
      fail(ErrorKind::system, "{} has no {}. Shoal needs UCX 1.13 or later.", name, symbol);
    }
    return found;
  };
  Library library{};
#define SHOAL_FIND(name) library.name = reinterpret_cast<decltype(library.name)>(find(#name));
  SHOAL_UCX_FUNCTIONS(SHOAL_FIND)
#undef SHOAL_FIND
  if (!user_wants_log) library.ucs_log_push_handler(keep_error);
  return library;
}

ucp_context_h start(const Variables& variables) {
  const Library& api = Library::get();
  const Defaults defaults(variables);
  ucp_config_t* config = nullptr;
  api.check(api.ucp_config_read(nullptr, nullptr, &config), "read its UCX_* variables");
  ucp_params_t params{};
  params.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  params.features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP;
  params.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  const ucs_status_t status =
      api.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &params, config, &context);
  api.ucp_config_release(config);
  api.check(status, "start");
  return context;
}

// From lines such as "#      resource 1  :  md 1  dev 1  flags -- tcp/eth0".
std::vector<std::string> resources_of(ucp_context_h context) {
  std::istringstream text(
      printed([&](FILE* file) { Library::get().ucp_context_print_info(context, file); }));
  std::vector<std::string> resources;
  for (std::string line; std::getline(text, line);) {
    if (!line.contains(" resource ")) continue;
    resources.push_back(line.substr(line.rfind(' ') + 1));
  }
  return resources;
}

}  // namespace

const Library& Library::get() {
  static const Library library = load();
  return library;
}

std::string Library::explain(ucs_status_t status) const {
  const std::string logged = std::exchange(logged_error, "");
  if (logged.empty()) return ucs_status_string(status);
  return std::format("{} (UCX logged \"{}\")", ucs_status_string(status), logged);
}

void Library::check(ucs_status_t status, const char* action) const {
  if (status != UCS_OK) fail(ErrorKind::system, "UCX cannot {}: {}", action, explain(status));
}

std::string printed(const std::function<void(FILE*)>& print) {
  char* data = nullptr;
  std::size_t size = 0;
  FILE* file = open_memstream(&data, &size);
  if (file == nullptr) fail_system("open a stream in memory");
  print(file);
  std::fclose(file);
  const std::unique_ptr<char, decltype(&std::free)> owner(data, std::free);
  return {data, size};
}

std::shared_ptr<const Context> Context::get(const Route& route) {
  if (living_contexts != 0 && depth_of_contexts != fork_depth()) {
    fail(ErrorKind::system,
         "this process was forked while its parent had a group that spans nodes, so it cannot use "
         "UCX. Start it with \"spawn\" or \"forkserver\".");
  }
  const std::size_t id = std::hash<std::string>()(route.devices) + (route.rdma ? 1 : 0);
  return per_process<WeakTable<const Context>>().find_or(
      id, [&] { return std::make_shared<Context>(route); });
}

Context::Context(const Route& route)
    : route_(route),
      handle_(start(variables_for(route))),
      has_rdma_(std::ranges::any_of(resources_of(handle_), host::is_rdma)) {
  depth_of_contexts = fork_depth();
  ++living_contexts;
}

Context::~Context() {
  Library::get().ucp_cleanup(handle_);
  --living_contexts;
}

ucp_worker_h Context::make_worker() const {
  const Library& api = Library::get();
  const Defaults defaults(variables_for(route_));
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  api.check(api.ucp_worker_create(handle_, &params, &worker), "open its devices");
  return worker;
}

bool can_use_loopback() try {
  return !std::string_view(Library::get().ucp_get_version_string()).starts_with("1.20.");
} catch (const Error&) {
  return true;  // Whoever needs the library reports that it is missing.
}

host::UcxFacts survey() {
  const Library& api = Library::get();
  Dl_info where{};
  dladdr(reinterpret_cast<void*>(api.ucp_cleanup), &where);
  ucp_context_h context = start({});
  host::UcxFacts facts{api.ucp_get_version_string(), where.dli_fname, resources_of(context)};
  api.ucp_cleanup(context);
  return facts;
}

}  // namespace shoal::ucx
