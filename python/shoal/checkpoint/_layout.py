"""Which regions of a tensor this rank holds, and in what memory."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shoal._compat.tensors import is_sharding, local_part
from shoal.checkpoint._errors import Fault
from shoal.checkpoint._index import DTYPE_CODES
from shoal.checkpoint._regions import Dims, Part, Region, cut_range, dense_strides, overlap
from shoal.optim._parameters import Shard


class Block(NamedTuple):
    """A region of a DTensor's local tensor, and where it starts in the whole."""

    local: Region
    offset: Dims


def check_tensor(tensor: torch.Tensor, what: str) -> None:
    """Raises unless the tensor's elements can be saved and loaded."""
    local = local_part(tensor)
    if torch.nn.parameter.is_lazy(local):
        raise Fault(f"{what} is not initialised yet; run the lazy module once first")
    if local.is_meta:
        raise Fault(f"{what} is on the meta device; give it memory first, as with to_empty()")
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Fault(f"{what} is a {type(local).__name__}; convert it to a plain tensor")
    if local.layout != torch.strided or local.is_nested:
        raise Fault(f"{what} is sparse or nested; convert it to a dense tensor")
    if local.dtype not in DTYPE_CODES:
        raise Fault(f"{what} is {local.dtype}, which safetensors lacks; convert it")
    if not isinstance(tensor, DTensor):
        return
    for placement in tensor.placements:
        if not placement.is_replicate() and not is_sharding(placement):
            raise Fault(
                f"{what} has the placement {placement!r}; redistribute it to Shard or Replicate"
            )
    blocks = blocks_of(tensor)
    shape = [at + size for at, size in zip(*blocks[-1].local, strict=True)] if blocks else None
    if shape != (list(local.shape) if local.numel() else None):
        raise Fault(
            f"{what} has a local shape of {tuple(local.shape)}, which its placements "
            f"{tensor.placements} do not give; split it as torch.chunk does"
        )


def blocks_of(tensor: DTensor) -> tuple[Block, ...]:
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    splits = tuple(zip(tensor.placements, mesh.shape, coordinate, strict=True))
    return _blocks(tuple(tensor.shape), splits)


@functools.lru_cache(maxsize=256)
def _blocks(shape: tuple[int, ...], splits: tuple[tuple[Any, int, int], ...]) -> tuple[Block, ...]:
    """A strided shard, which FSDP2 makes over tensor parallelism, can be several blocks."""
    held = [[range(size)] for size in shape]
    for placement, ranks, rank in splits:
        if placement.is_replicate():
            continue
        runs, factor = held[placement.dim], int(getattr(placement, "split_factor", 1))
        chunks = (_chunk(_chunk(runs, factor, index), ranks, rank) for index in range(factor))
        held[placement.dim] = [run for chunk in chunks for run in chunk]
    placed = (zip(runs, itertools.accumulate([0, *map(len, runs)]), strict=False) for runs in held)
    return tuple(
        Block(
            Region(tuple(at for _, at in sides), tuple(len(run) for run, _ in sides)),
            tuple(run.start for run, _ in sides),
        )
        for sides in itertools.product(*placed)
        if all(run for run, _ in sides)
    )


def _chunk(runs: list[range], chunks: int, index: int) -> list[range]:
    """What torch.chunk would give of the runs laid end to end."""
    size = -(-sum(map(len, runs)) // chunks)
    start, taken = index * size, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return [run for run in taken if run]


def parts_of(tensor: torch.Tensor) -> list[Part]:
    local = local_part(tensor).detach()
    return _in_whole(tensor, [Part([0] * local.dim(), local)] if local.numel() else [])


def parts_of_shard(shard: Shard, name: str) -> list[Part]:
    flat, shape = shard.tensors[name], local_part(shard.parameter).shape
    strides, base = dense_strides(shape, shard.dim_order), flat.storage_offset() - shard.first
    parts = [
        Part(region.offset, flat.as_strided(region.shape, strides, base + first))
        for first, region in cut_range(shape, shard.dim_order, shard.first, flat.numel())
    ]
    return _in_whole(shard.parameter, parts)


def _in_whole(tensor: torch.Tensor, local_parts: list[Part]) -> list[Part]:
    if not isinstance(tensor, DTensor):
        return local_parts
    return [placed for part in local_parts for placed in _place(part, blocks_of(tensor))]


def _place(part: Part, blocks: tuple[Block, ...]) -> Iterator[Part]:
    for block in blocks:
        if region := overlap(part.region, block.local):
            starts = zip(region.offset, block.local.offset, block.offset, strict=True)
            yield Part([at - local + whole for at, local, whole in starts], part.narrow(region))
