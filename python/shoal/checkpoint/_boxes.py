"""Boxes: the rectangular regions of a tensor that ranks hold and files store."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

Dims = Sequence[int]


class Box(NamedTuple):
    offset: Dims
    shape: Dims


class Part(NamedTuple):
    """The memory that holds the box of a tensor that starts at `offset`."""

    offset: Dims
    view: torch.Tensor

    @property
    def box(self) -> Box:
        return Box(self.offset, self.view.shape)

    def narrow(self, box: Box) -> torch.Tensor:
        if self.view.shape == tuple(box.shape):
            return self.view
        spans = zip(box.offset, self.offset, box.shape, strict=True)
        return self.view[tuple(slice(at - base, at - base + size) for at, base, size in spans)]


def overlap(one: Box, other: Box) -> Box | None:
    offset, shape = [], []
    for start, size, other_start, other_size in zip(*one, *other, strict=True):
        offset.append(max(start, other_start))
        shape.append(min(start + size, other_start + other_size) - offset[-1])
        if shape[-1] <= 0:
            return None
    return Box(offset, shape)


def dense_strides(shape: Dims, dim_order: Dims) -> list[int]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(dim_order):
        strides[dim] = stride
        stride *= shape[dim]
    return strides


def cut_range(shape: Dims, dim_order: Dims, first: int, count: int) -> Iterator[tuple[int, Box]]:
    """Cuts a run of elements, numbered in `dim_order`, into at most two boxes a dimension.

    Each box is a run too, and comes with the number of its first element.
    """
    if count and count == math.prod(shape):
        yield 0, Box([0] * len(shape), shape)
        return
    strides = dense_strides(shape, dim_order)
    while count:
        offset = [first // stride % size for stride, size in zip(strides, shape, strict=True)]
        sizes = list(shape)
        for dim in dim_order:
            if first % strides[dim] == 0 and strides[dim] <= count:
                sizes[dim] = min(count // strides[dim], shape[dim] - offset[dim])
                break
            sizes[dim] = 1
        yield first, Box(offset, sizes)
        first += math.prod(sizes)
        count -= math.prod(sizes)


def tile(shape: Dims, boxes: Sequence[Box]) -> bool:
    """Whether the boxes hold each element of a tensor exactly once."""
    whole = Box([0] * len(shape), list(shape))
    if 0 in shape or not boxes:
        return 0 in shape and not boxes
    if boxes == [whole]:
        return True
    if any(len(box.offset) != len(shape) or min(box.shape, default=0) < 1 for box in boxes):
        return False
    # Differencing a box's indicator function along each dimension leaves +1 or -1 at its corners.
    # That is linear and invertible, so the boxes sum to the whole if and only if the corners do.
    corners: Counter[tuple[int, ...]] = Counter()
    for weight, box in [(-1, whole), *((1, box) for box in boxes)]:
        ends = [
            [(start, 1), (start + size, -1)] if start + size != limit else [(start, 1)]
            for start, size, limit in zip(*box, shape, strict=True)
        ]
        for corner in itertools.product(*ends):
            corners[tuple(at for at, _ in corner)] += weight * math.prod(sign for _, sign in corner)
    return not any(corners.values())
