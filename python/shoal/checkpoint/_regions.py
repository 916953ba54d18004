"""The rectangular regions of a tensor that ranks hold and files store.

The geometry is in src/training/regions.cpp.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from shoal._library import core

Dims = Sequence[int]


class Region(NamedTuple):
    offset: Dims
    shape: Dims


class Part(NamedTuple):
    """The memory that holds the region of a tensor that starts at `offset`."""

    offset: Dims
    view: torch.Tensor

    @property
    def region(self) -> Region:
        return Region(self.offset, self.view.shape)

    def narrow(self, region: Region) -> torch.Tensor:
        if self.view.shape == tuple(region.shape):
            return self.view
        spans = zip(region.offset, self.offset, region.shape, strict=True)
        return self.view[tuple(slice(at - base, at - base + size) for at, base, size in spans)]


def overlap(one: Region, other: Region) -> Region | None:
    both = core.geometry.overlap(one, other)
    return Region(*both) if both else None


def dense_strides(shape: Dims, dim_order: Dims) -> list[int]:
    return list(core.geometry.dense_strides(shape, dim_order))


def cut_range(shape: Dims, dim_order: Dims, first: int, count: int) -> list[tuple[int, Region]]:
    """Regions that hold a run of elements, numbered in `dim_order`, each with where it starts."""
    cuts = core.geometry.cut_range(shape, dim_order, first, count)
    return [(start, Region(offset, sizes)) for start, offset, sizes in cuts]


def tile(shape: Dims, regions: Sequence[Region]) -> bool:
    """Whether the regions hold each element of a tensor exactly once."""
    return bool(core.geometry.tile(shape, regions))
