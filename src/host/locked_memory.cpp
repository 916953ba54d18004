#include "host/locked_memory.h"

#include <linux/capability.h>
#include <sys/resource.h>

#include <cstdlib>

#include "base/fail.h"
#include "base/numbers.h"
#include "host/system_files.h"

namespace shoal::host {
namespace {

// Room for UCX's queues and pools and for the buffers that Shoal registers. The usual defaults,
// 64 KiB, 8 MiB and 64 MiB, are far below it.
constexpr std::uint64_t least_limit = 512 * mib;

bool may_lock_anything(const std::filesystem::path& process) {
  // Capabilities count only in the first user namespace, which maps all ids. A rootless container
  // shows them too.
  const std::string ids = first_line(process / "uid_map");
  if (!ids.empty() && !ids.ends_with(" 4294967295")) return false;
  const std::string mask = field_of(process / "status", "CapEff").value_or("0");
  return ((std::strtoull(mask.c_str(), nullptr, 16) >> CAP_IPC_LOCK) & 1) != 0;
}

}  // namespace

std::optional<Problem> LockedMemory::problem() const {
  if (is_exempt || !limit || *limit >= least_limit) return std::nullopt;
  return Problem{
      std::format("The locked-memory limit is {} KiB, and RDMA needs at least {} MiB.",
                  *limit / kib, least_limit / mib),
      "Raise it. Shell: `ulimit -l unlimited`, after `* - memlock unlimited` in "
      "/etc/security/limits.conf. Docker: `--ulimit memlock=-1`. systemd: `LimitMEMLOCK=infinity`. "
      "Slurm: that line for slurmd, and `PropagateResourceLimitsExcept=MEMLOCK` in slurm.conf. "
      "Kubernetes: add IPC_LOCK to the container's securityContext.capabilities."};
}

LockedMemory locked_memory(const std::filesystem::path& root) {
  rlimit limits{};
  if (getrlimit(RLIMIT_MEMLOCK, &limits) != 0) fail_system("read the locked-memory limit");
  LockedMemory memory;
  if (limits.rlim_cur != RLIM_INFINITY) memory.limit = limits.rlim_cur;
  memory.is_exempt = may_lock_anything(root / "proc/self");
  return memory;
}

}  // namespace shoal::host
