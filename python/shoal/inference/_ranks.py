"""The ranks that share one model."""

import warnings
from collections.abc import Mapping
from typing import Any, cast

import torch
import torch.distributed as dist
import xxhash

from shoal._compat.groups import default_group, timeout_of
from shoal._init import init
from shoal._native import native
from shoal._together import AllRanks


class Ranks(AllRanks):
    """Making one is collective, and so are its methods other than `notify`."""

    def __init__(self, size: int | None, group: dist.ProcessGroup | None) -> None:
        init()
        super().__init__(_choose_group(size, group), "load the model")
        self.executor: Any = native.inference.Executor(self.group)

    def notify(self, text: str) -> None:
        if self.rank == 0:
            warnings.warn(f"shoal: {text}", stacklevel=2)

    def require_same(self, values: object, what: str, remedy: str) -> None:
        """Compares tensors, numbers and strings, also in lists and dicts, and nothing else."""
        if self.size == 1:
            return
        digest = xxhash.xxh3_64()
        _feed(digest, "", values)
        digests = self.executor.share(digest.intdigest())
        if others := [str(rank) for rank, one in enumerate(digests) if one != digests[0]]:
            raise ValueError(
                f"shoal: the {what} differ between rank 0 and rank {', '.join(others)}. {remedy}"
            )


def _choose_group(size: int | None, given: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """None for a rank on its own."""
    group = given or default_group()
    available = group.size()
    size = size or available
    if available % size or (given and size != available):
        raise ValueError(
            f"shoal: tp_size is {size}, but the {'group' if given else 'job'} has {available} "
            f"rank{'s' * (available > 1)}. Start a multiple of {size}, as with "
            f"`torchrun --nproc-per-node {size}`, or leave tp_size out."
        )
    if size == 1:
        return None
    pairs = dist.get_backend_config(group).split(",")
    if size == available and "cpu:shoal" in pairs:
        return group
    first = group.rank() // size * size
    members = dist.get_process_group_ranks(group)[first : first + size]
    vendors = [
        it for it in pairs if not it.startswith("cpu:") and not it.endswith((":gloo", ":shoal"))
    ]
    backend = ",".join(["cpu:shoal", *vendors]) if vendors else "shoal"
    made = dist.new_group(members, timeout_of(group), backend, use_local_synchronization=True)
    return cast(dist.ProcessGroup, made)


def _feed(digest: Any, name: str, value: object) -> None:
    if isinstance(value, torch.Tensor):
        digest.update(f"{name}{value.dtype}{value.shape}".encode())
        flat = value.detach().cpu().contiguous().view(-1)
        if flat.numel():
            digest.update(flat.as_strided(flat.shape, [1]).view(torch.uint8).numpy())
    elif isinstance(value, int | float | str):
        digest.update(f"{name}={value!r};".encode())
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _feed(digest, f"{name}.{index}", item)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            _feed(digest, f"{name}.{key}", value[key])
