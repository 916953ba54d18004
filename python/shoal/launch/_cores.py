"""Gives a rank its cores, and torch its thread count."""

import os

import torch
import torch.distributed as dist

from shoal._library import core


def take_cores() -> None:
    """Collective, on the default group."""
    affinity = torch.frombuffer(bytearray(core.affinity()), dtype=torch.uint8)
    affinities = [torch.empty_like(affinity) for _ in range(dist.get_world_size())]
    dist.all_gather(affinities, affinity)
    packed = b"".join(bytes(one.tolist()) for one in affinities)
    cpus, threads = core.place(packed, dist.get_rank(), _chosen_threads())
    if cpus:
        core.bind_process(cpus)
    if threads and threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if len(affinities) > 1 and not os.environ.get("OMP_NUM_THREADS"):
        # Without it, Accelerate deals out the machine's cores again, with no regard to a quota.
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def _chosen_threads() -> int | None:
    threads = torch.get_num_threads()
    if core.threads_in_environment():
        return threads
    # torch does not tell whether set_num_threads was called. Any count but a default shows it.
    if os.environ.get("OMP_NUM_THREADS"):
        return None if threads == 1 else threads
    is_default = threads in (len(os.sched_getaffinity(0)), os.cpu_count()) or any(
        threads == len(core.numa_nodes_of_cores(allowed_only)) for allowed_only in (True, False)
    )
    return None if is_default else threads
