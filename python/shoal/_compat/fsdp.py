"""Torch's FSDP2. It is slow to import, so only the functions that need it do."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


def default_collectives() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The all-gather and the reduce-scatter of a unit that has been given no others."""
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    return _fsdp_collectives.DefaultAllGather(), _fsdp_collectives.DefaultReduceScatter()


def may_have_been_gathered(model: Any) -> bool:
    """Of a sharded model. A weight's first gather fixes the form of all later ones."""
    states = [it._get_fsdp_state() for it in model.modules() if hasattr(it, "_get_fsdp_state")]
    return not hasattr(model, "_get_fsdp_state") or any(it._is_root is not None for it in states)


@contextlib.contextmanager
def seeming_sharded(units: Iterable[Any]) -> Iterator[None]:
    """Inside this, state_dict() does not free the whole weights that the units have gathered."""
    groups = [group for it in units if (group := it._get_fsdp_state()._fsdp_param_group)]
    states = [group._sharded_state for group in groups]
    for group, state in zip(groups, states, strict=True):
        group._sharded_state = type(state).SHARDED
    try:
        yield
    finally:
        for group, state in zip(groups, states, strict=True):
            group._sharded_state = state


def reduce_all_gradients(unit: Any) -> None:
    """Makes the unit reduce its unused parameters too, and heed `grad_dtype`."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    if hasattr(FSDPParam, "unsharded_grad_dtype"):  # Since torch 2.15, which can do both.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    elif (group := unit._get_fsdp_state()._fsdp_param_group) is not None:
        _patch_post_backward(group)


def _patch_post_backward(group: Any) -> None:
    reduce = group.post_backward

    def prepare_and_reduce(*unused: object) -> None:
        trained = [one for one in group.fsdp_params if one.sharded_param.requires_grad]
        for one in trained:
            whole = getattr(one, "_unsharded_param", None)
            if whole is not None and whole.grad is None:
                whole.grad = torch.zeros_like(whole)
        shards = [one.sharded_param for one in trained]
        if all(shard.grad_dtype == shard.dtype for shard in shards):
            reduce(*unused)
            return
        # A unit's gradients have one type.
        group._orig_dtype = group._reduce_dtype = torch.float32
        for shard in shards:
            shard.grad_dtype = torch.float32
        reduce(*unused)
        for shard in shards:
            if shard.grad is not None:
                shard.grad = _described_anew(shard.grad)

    group.post_backward = prepare_and_reduce


def _described_anew(gradient: Any) -> Any:
    """FSDP2 has given it the parameter's description, with the parameter's dtype."""
    return type(gradient).from_local(
        gradient.to_local(),
        gradient.device_mesh,
        gradient.placements,
        shape=gradient.shape,
        stride=gradient.stride(),
    )
