// Which launcher started this process, from its environment.

#include <charconv>

#include "base/fail.h"
#include "base/settings.h"
#include "rendezvous/launch/slurm.h"
#include "rendezvous/store/socket.h"
#include "shoal/launch.h"

namespace shoal {
namespace {

using Route = Launch::Route;

constexpr int most_ranks = 65536;
constexpr int default_port = 29500;

bool is_set(const char* name) {
  return environment_value(name).has_value();
}

std::string text(const char* name) {
  return environment_value(name).value_or("");
}

std::optional<int> parse_number(const std::string& digits) {
  int value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return error == std::errc() && *end == '\0' ? std::optional(value) : std::nullopt;
}

int number(const char* name, int least, int most, std::optional<int> fallback = std::nullopt) {
  if (!is_set(name) && fallback) return *fallback;
  const auto value = parse_number(text(name));
  if (!value || *value < least || *value > most) {
    fail(ErrorKind::invalid_argument, "{} is {}, but must be a whole number from {} to {}", name,
         is_set(name) ? '"' + text(name) + '"' : "not set", least, most);
  }
  return *value;
}

struct Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
};

constexpr Variables torch_variables{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};

Launch read(std::string launcher, const Variables& names) {
  Launch launch;
  launch.launcher = std::move(launcher);
  launch.size = number(names.size, 1, most_ranks);
  launch.rank =
      number(names.rank, 0, launch.size - 1, launch.size == 1 ? std::optional(0) : std::nullopt);
  launch.local_rank = number(names.local_rank, 0, most_ranks, 0);
  launch.local_size = number(names.local_size, 1, most_ranks, launch.local_rank + 1);
  return launch;
}

void use_address(Launch& launch, const char* host = "MASTER_ADDR",
                 const char* port = "MASTER_PORT") {
  launch.route = Route::address;
  launch.host = text(host);
  if (launch.host.starts_with('[') && launch.host.ends_with(']')) {
    launch.host = launch.host.substr(1, launch.host.size() - 2);
  }
  launch.port = number(port, 1, 65535, default_port);
}

// Scripts often default MASTER_ADDR to localhost, which cannot serve a job on several hosts.
Launch preferring_address(Launch launch) {
  if (launch.local_size < launch.size && is_set("MASTER_ADDR") &&
      !launch::is_loopback(text("MASTER_ADDR"))) {
    use_address(launch);
  }
  return launch;
}

Launch from_torchrun() {
  Launch launch = read("torchrun", torch_variables);
  use_address(launch);
  launch.job = text("TORCHELASTIC_RUN_ID");
  if (text("TORCHELASTIC_USE_AGENT_STORE") == "True") launch.route = Route::agent;
  return launch;
}

Launch from_open_mpi() {
  Launch launch = read("Open MPI", {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                    "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  launch.job = text("PMIX_NAMESPACE") + text("OMPI_MCA_orte_precondition_transports");
  launch.route = Route::pmix;
  if (launch.local_size == launch.size) {
    launch.route = Route::derived;
    launch.host = launch::loopback;
  }
  return preferring_address(launch);
}

Launch from_hydra() {
  Launch launch = read(is_set("I_MPI_HYDRA_TOPOLIB") ? "Intel MPI" : "MPICH",
                       {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  launch.route = Route::pmi;
  return preferring_address(launch);
}

Launch from_srun() {
  Launch launch = read("srun", {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""});
  launch.local_size = launch::tasks_on_node(text("SLURM_STEP_TASKS_PER_NODE"),
                                            number("SLURM_NODEID", 0, most_ranks, 0))
                          .value_or(launch.local_size);
  launch.route = Route::derived;
  launch.host = launch.local_size == launch.size ? launch::loopback
                                                 : launch::first_host(text("SLURM_STEP_NODELIST"));
  launch.job = std::format("{}.{}.{}", text("SLURM_JOB_ID"), text("SLURM_STEP_ID"),
                           text("SLURM_SRUN_COMM_PORT"));
  return preferring_address(launch);
}

// The operators number pods, not processes. A PyTorchJob's WORLD_SIZE even counts the processes
// that torchrun would have started, so neither it nor RANK can be used.
Launch from_kubeflow() {
  if (is_set("PET_RDZV_ENDPOINT") || (!is_set("PET_NODE_RANK") && text("PET_NNODES") != "1")) {
    fail(ErrorKind::invalid_argument,
         "this pod has no rank, since its job is elastic or has no Master. Start the program with "
         "`shoal run`, and give the job a Master or an elasticPolicy.");
  }
  Launch launch = read(is_set("MASTER_ADDR") ? "PyTorchJob" : "TrainJob",
                       {"PET_NODE_RANK", "PET_NNODES", "LOCAL_RANK", ""});
  if (is_set("LOCAL_RANK")) {
    launch.local_size = number("LOCAL_WORLD_SIZE", 1, most_ranks / launch.size,
                               parse_number(text("PET_NPROC_PER_NODE")).value_or(1));
    launch.local_rank = number("LOCAL_RANK", 0, launch.local_size - 1);
  }
  launch.rank = launch.rank * launch.local_size + launch.local_rank;
  launch.size *= launch.local_size;
  use_address(launch, "PET_MASTER_ADDR", "PET_MASTER_PORT");
  return launch;
}

// mpirun in a Slurm job starts its helpers with srun, and srun can set PMI's variables too.
std::optional<Launch> from_cluster() {
  if (is_set("OMPI_COMM_WORLD_SIZE")) return from_open_mpi();
  if (is_set("MPI_LOCALNRANKS")) return from_hydra();
  // A batch script has SLURM_NTASKS and SLURM_PROCID too, but it is one process.
  if (is_set("SLURM_STEP_NUM_TASKS")) return from_srun();
  if (is_set("PMI_SIZE")) return from_hydra();
  return std::nullopt;
}

Launch from_outer_launcher() {
  const auto cluster = from_cluster();
  if (is_set("PET_NNODES") && (!cluster || cluster->size == 1)) return from_kubeflow();
  // A launcher's process that has started more ranks itself gives them a larger WORLD_SIZE.
  const bool has_more = is_set("WORLD_SIZE") && !is_set("PET_NNODES") &&
                        (!cluster || number("WORLD_SIZE", 1, most_ranks) > cluster->size);
  if (!has_more) return cluster.value_or(Launch());
  Launch launch = read("RANK and WORLD_SIZE", torch_variables);
  use_address(launch);
  return launch;
}

}  // namespace

// Launchers nest, and each leaves its variables to the next. The innermost one counts.
Launch Launch::find() {
  if (is_set("TORCHELASTIC_RUN_ID")) return from_torchrun();
  Launch launch = from_outer_launcher();
  if (number("PADDLE_TRAINERS_NUM", 0, most_ranks, 1) > launch.size) {
    fail(ErrorKind::invalid_argument,
         "PADDLE_TRAINERS_NUM says that paddle.distributed.launch started this job, and its "
         "processes would each work alone. Start it with mpirun or srun, or form the group on "
         "Paddle's own with Communicator.from_all_gather (form_group in C++).");
  }
  return launch;
}

bool Launch::is_on_one_host() const {
  return size == 1 || (route == Route::pmi && local_size == size) || launch::is_loopback(host);
}

}  // namespace shoal
