"""The ranks that an engine trains on."""

import logging
import os
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist

from shoal._compat.groups import default_group, timeout_of
from shoal._devices import take_device
from shoal._topology import node_of

_log = logging.getLogger("shoal")


class Ranks:
    """All ranks of the default group. Making this is collective."""

    def __init__(self, on_cpus: bool = False) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        world, is_ours = default_group(), backends.get("cpu") == "shoal"
        #: For CPU tensors: Shoal's, even if the script has made a default group of another backend.
        self.group = cast(
            dist.ProcessGroup,
            world if is_ours else dist.new_group(backend="shoal", timeout=timeout_of(world)),
        )
        nodes = [node_of(rank, self.group) for rank in range(self.size)]
        self.span_nodes = len(set(nodes)) > 1
        before = nodes[: self.rank].count(nodes[self.rank])
        self.local_rank = int(os.environ.get("LOCAL_RANK", before))

        self.device, self.device_group = torch.device("cpu"), self.group
        accelerator = None if on_cpus else torch.accelerator.current_accelerator(True)
        if accelerator is not None and accelerator.type in backends:
            self.device = cast(torch.device, take_device(self.local_rank))
            self.device_group = world
        elif accelerator is not None:
            self.notice(
                f"the engine trains on CPUs, because the default group has no backend for "
                f"{accelerator.type}. To use it, leave making the group to shoal.init()."
            )

    def in_place(self, collective: Callable[..., object], tensor: torch.Tensor) -> None:
        """Calls it with the group for the tensor. NCCL takes no sparse or transposed one."""
        if tensor.is_cpu:
            collective(tensor, group=self.group)
        elif not tensor.is_sparse and tensor.is_contiguous():
            collective(tensor, group=self.device_group)
        else:
            copy = tensor.cpu() if tensor.is_sparse else tensor.contiguous()
            self.in_place(collective, copy)
            tensor.copy_(copy.to(tensor.device))

    def notice(self, text: str) -> None:
        if self.rank == 0:
            _log.warning("shoal: %s", text)
