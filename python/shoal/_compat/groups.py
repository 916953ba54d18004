"""Torch's process groups."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def default_group() -> dist.ProcessGroup:
    """Unlike `dist.group.WORLD`, it raises if there is none."""
    return dist.distributed_c10d._get_default_group()


def has_backend(group: dist.ProcessGroup, device: torch.device) -> bool:
    return torch.device(device.type) in group._device_types


def backend_for(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """For `new_group`, which inherits none. None if no backend of the group tells its own."""
    for device in sorted(group._device_types, key=lambda device: device.type != "cpu"):
        with contextlib.suppress(AttributeError, RuntimeError):
            timeout: timedelta = backend_for(group, device).options._timeout
            return timeout
    return None


def skip_flight_recorder(backend: str) -> None:
    """Older releases of torch record no calls on a backend's behalf, and have no such set."""
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(backend)


def copy_of_gloo(group: dist.ProcessGroup, gloo: Any, name: str) -> object:
    """The ranks of `group`, for the devices that its backend `gloo` serves. Collective.

    Torch 2.11's `split_group` connects once for each type of device that Gloo serves, each time
    under the same keys. A rank then reads its peer's earlier address, and hangs.
    """
    store = dist.PrefixStore(name, group.get_group_store())
    backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), gloo.options._timeout)
    kind = dist.ProcessGroup.BackendType.GLOO
    copy = dist.ProcessGroup(store, group.rank(), group.size())
    copy._set_default_backend(kind)
    for device in group._device_types:
        if isinstance(group._get_backend(device), dist.ProcessGroupGloo):
            copy._register_backend(device, kind, backend)
    return copy
