"""Which accelerator a rank gets, and which library carries its tensors."""

import os
import socket

import torch
import torch.distributed as dist

from shoal._together import all_gather


def take_device(local_rank: int) -> torch.device | None:
    """Makes a card the current one, if there is any. They are dealt to a host's ranks in turn."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return None
    device = torch.device(accelerator.type, local_rank % torch.accelerator.device_count())
    torch.accelerator.set_device_index(device)
    return device


def agree_on_backend(device: torch.device | None) -> str:
    """Collective. The vendor's library needs every rank to have it, and a card to itself."""
    offer = (None, None) if device is None else (_backend_for(device), _identity_of(device))
    offers = all_gather(offer, dist.group.WORLD)
    backends, cards = (set(column) for column in zip(*offers, strict=True))
    backend = offer[0]
    if backend is None or len(backends) > 1 or len(cards) < len(offers):
        return "shoal"
    # A group holds one backend of each type, and all that are not torch's own have the same type.
    types, custom = dist.Backend.backend_type_map, dist.ProcessGroup.BackendType.CUSTOM
    if types.get(backend.rpartition(":")[2]) == custom:
        types["shoal"] = dist.ProcessGroup.BackendType.UNDEFINED
    return backend


def _backend_for(device: torch.device) -> str | None:
    name = dist.Backend.default_device_backend_map.get(device.type)
    return f"cpu:shoal,{device.type}:{name}" if name and dist.is_backend_available(name) else None


def _identity_of(device: torch.device) -> tuple[str, str, int]:
    """A launcher may show each rank one card, which all of them then know as card 0."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    uuid = describe and getattr(describe(device), "uuid", None)
    visible = sorted(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES"))
    return socket.gethostname(), str(uuid or visible), device.index
