"""Where a group's ranks are, what carries their data, and how much. Ranks are the group's own."""

from typing import Any

import torch
import torch.distributed as dist

from shoal._compat.groups import backend_for, default_group
from shoal._native import native
from shoal._stats import Stats, stats_from


def backend_of(group: dist.ProcessGroup | None) -> Any:
    chosen = group or default_group()
    backend = backend_for(chosen, torch.device("cpu"))
    if not isinstance(backend, native.Backend):
        raise ValueError(f'shoal: the backend of this group is {chosen.name()}, not "shoal"')
    return backend


def node_of(rank: int, group: dist.ProcessGroup | None = None) -> int:
    """The node of `rank`. Ranks that share memory are a node; rank 0's is node 0."""
    return int(backend_of(group).node_of(rank))


def transport_to(rank: int, group: dist.ProcessGroup | None = None) -> str:
    """How this rank reaches `rank`: "shm", or such as "tcp/eth0" or "rc_mlx5/mlx5_0:1"."""
    return str(backend_of(group).transport_to(rank))


def stats(group: dist.ProcessGroup | None = None) -> Stats:
    """This rank's bytes, time and waiting, by peer. The calls of the group's optimizers count."""
    return stats_from(backend_of(group).stats(False))


def group_stats(group: dist.ProcessGroup | None = None) -> Stats:
    """The sum of all ranks' stats(), in which any rank may be the straggler. A collective."""
    return stats_from(backend_of(group).stats(True))


def reset_stats(group: dist.ProcessGroup | None = None) -> None:
    """Starts this rank's stats() again from zero."""
    backend_of(group).reset_stats()
