"""Makes the native optimizer whose shards live where the parameters ask."""

from typing import Any

import torch
import torch.distributed as dist

from shoal import _settings
from shoal._native import native
from shoal._wire import Wire, wire_format
from shoal.optim import _groups, _kernels, _parameters, _passes
from shoal.optim._parameters import Piece
from shoal.optim._placeholder import ShardedGradient


def make_optimizer(
    group: dist.ProcessGroup | None,
    device: torch.device,
    offload: bool,
    wire: Wire | None,
    packs_moments: bool,
) -> Any:
    if offload or _parameters.is_host(device):
        hosts = _groups.for_hosts(group)
        if wire is not None and hosts is not None and not native.has_shoal_backend(hosts):
            raise ValueError(
                f'shoal: wire="{wire}" needs a group whose backend is "shoal", not {hosts.name()}'
            )
        options = _settings.share_weights(), wire_format(wire), packs_moments
        ranks = _groups.native_ranks(hosts, group)
        return native.host_optimizer(ranks, ShardedGradient, *options, device if offload else None)
    if wire is not None:
        raise ValueError(
            f"shoal: wire={wire!r} is for the hosts' network, and the parameters are on {device}. "
            "Leave it out, or pass offload=True."
        )
    ranks = _groups.native_ranks(_groups.for_hosts(group), group)
    devices, measure = _groups.for_devices(group, device), _kernels.measure_address(device)
    return native.device_optimizer(
        ranks, ShardedGradient, device, devices, _update, measure, packs_moments
    )


def _update(rows: list[Any], factor: torch.Tensor, skip: torch.Tensor) -> None:
    _passes.update([Piece(*row) for row in rows], factor, skip)
