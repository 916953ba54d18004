"""Converts between whole shards and the state in the format of torch's optimizers."""

from contextlib import nullcontext
from typing import Any

import torch

from shoal.optim._parameters import Shard, describe


def _shaped(shard: Shard, flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(shard.parameter.shape, shard.parameter.stride())


def state_of(shard: Shard) -> dict[str, torch.Tensor]:
    flats = shard.tensors | {name: moment.read().float() for name, moment in shard.packed.items()}
    return {name: _shaped(shard, flat) for name, flat in flats.items() if name != "weight"}


def restore(shards: list[Shard], saved: dict[torch.Tensor, dict[str, Any]]) -> None:
    """Raises ValueError before it changes anything, if some state does not fit."""
    copies = []
    for shard in shards:
        state = saved[shard.parameter]
        for name in filter(lambda name: name != "weight", shard.tensors):
            source = state.get(name)
            is_missing = source is None and bool(state) and name != "master"
            if is_missing or (source is not None and source.shape != shard.parameter.shape):
                raise ValueError(
                    f"shoal: the state_dict has no {name} that fits {describe(shard.parameter)}"
                )
            copies.append((shard, name, source))
    for shard, name, source in copies:
        moment = shard.packed.get(name)
        with moment.replacing() if moment else nullcontext(shard.tensors[name]) as flat:
            flat.zero_() if source is None else _shaped(shard, flat).copy_(source)
