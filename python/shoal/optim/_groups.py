"""The groups on which an optimizer's collectives cannot mix with the program's."""

from typing import Any

import torch
import torch.distributed as dist

from shoal._compat.groups import backend_for, copy_of_gloo, has_backend, timeout_of
from shoal._native import native
from shoal._together import new_name
from shoal.launch import duration

_CPU = torch.device("cpu")


def for_hosts(group: dist.ProcessGroup | None) -> Any:
    """None for one rank. A group of Shoal's is returned as it is, and copied natively."""
    if group is None or group.size() == 1:
        return None
    if not has_backend(group, _CPU):
        return _remade(group, "shoal")
    return group if native.has_shoal_backend(group) else _copy(group, _CPU)


def native_ranks(hosts: Any, group: dist.ProcessGroup | None) -> Any:
    """`hosts` is what `for_hosts` has made of `group`."""
    return native.OptimizerRanks(hosts, duration(timeout_of(group) if group else None))


def for_devices(group: dist.ProcessGroup | None, device: torch.device) -> Any:
    """None for one rank."""
    if group is None or group.size() == 1:
        return None
    if not has_backend(group, device):
        raise ValueError(
            f"shoal: the parameters are on {device}, and the group's backends are "
            f"{dist.get_backend_config(group)}. Make it with shoal.init(), or pass offload=True."
        )
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends[device.type] != backends.get("cpu") and _is_world(group):
        # A vendor's library may be able to split only a group that was bound to a device.
        return _remade(group, dist.get_backend_config(group))
    return _copy(group, device)


def _copy(group: dist.ProcessGroup, device: torch.device) -> Any:
    if not backend_for(group, device).supports_splitting:
        return _remade(group, dist.get_backend_config(group))
    # Unlike new_group, this leaves alone the count from which torch names everyone's groups.
    name = f"{group.group_name}/optimizer-{new_name(group)}"
    if isinstance(backend := backend_for(group, device), dist.ProcessGroupGloo):
        return copy_of_gloo(group, backend, name)
    return group.split_group(list(range(group.size())), group_name=name)  # type: ignore[arg-type]


def _is_world(group: dist.ProcessGroup) -> bool:
    return dist.get_process_group_ranks(group) == list(range(dist.get_world_size()))


def _remade(group: dist.ProcessGroup, backend: str) -> Any:
    if not _is_world(group):
        raise ValueError(
            f"shoal: the optimizer cannot copy a sub-group of the {dist.get_backend(group)} "
            'backend. Make it with "shoal" or "gloo", paired as in "cpu:shoal,cuda:nccl".'
        )
    return dist.new_group(backend=backend, timeout=timeout_of(group), group_desc="optimizer")
