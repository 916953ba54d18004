"""Where a group's ranks are, and what carries their data. Ranks are numbered within the group."""

from typing import Any

import torch
import torch.distributed as dist

from shoal._native import native


def backend_of(group: dist.ProcessGroup | None) -> Any:
    chosen = group or dist.distributed_c10d._get_default_group()
    backend = chosen._get_backend(torch.device("cpu"))
    if not isinstance(backend, native.Backend):
        raise ValueError(f'shoal: the backend of this group is {chosen.name()}, not "shoal"')
    return backend


def node_of(rank: int, group: dist.ProcessGroup | None = None) -> int:
    """The node of `rank`. Ranks that share memory are a node; rank 0's is node 0."""
    return int(backend_of(group).node_of(rank))


def transport_to(rank: int, group: dist.ProcessGroup | None = None) -> str:
    """How this rank reaches `rank`: "shm", or such as "tcp/eth0" or "rc_mlx5/mlx5_0:1"."""
    return str(backend_of(group).transport_to(rank))


def traffic(group: dist.ProcessGroup | None = None) -> dict[str, int]:
    """This rank's bytes_sent, messages_sent, rounds and connections between nodes so far."""
    return dict(backend_of(group).traffic())
