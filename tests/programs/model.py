"""The model that every program trains.

Each gradient depends on its weight, the batch and the buffers, and smoothly, so that rounding
errors do not grow.
"""

import functools
import math

import torch
from torch import nn

COUNT = 5
_SHAPES = ((7,), (5, 3), (1,), (67,), (2, 2))
_LARGE = (70_001,)


@functools.lru_cache(512)
def noise(shape, *seeds):
    """From -1 to 1, and exact in bfloat16. It must not be written to."""
    generator = torch.Generator().manual_seed(hash(seeds) % 2**32)
    return torch.randint(-128, 129, shape, generator=generator) / 128


def _terms(phase, parameters, used, wide):
    chosen = (p for p, is_used in zip(parameters, used, strict=True) if is_used)
    return sum((p.to(wide) + phase).sin().sum() for p in chosen)


class Block(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, total, phase, used):
        return total + _terms(phase, (self.weight, self.bias), used, total.dtype)


class Model(nn.Module):
    """Each rank has its own seed."""

    def __init__(self, setup, rank, dtype, device):
        super().__init__()
        self.wide = wide = torch.promote_types(dtype, torch.float32)
        shapes = [*_SHAPES[:3], _LARGE if setup.is_large else _SHAPES[3], _SHAPES[4]]
        values = [noise(it, rank, i).to(device, dtype, copy=True) for i, it in enumerate(shapes)]
        if setup.is_flat:
            parts = torch.cat([it.flatten() for it in values]).split(list(map(math.prod, shapes)))
            values = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.gain = nn.Parameter(values[0])
        self.blocks = nn.ModuleList([Block(*values[1:3]), Block(*values[3:])])
        for letter, name in (("c", "constant"), ("a", "average")):
            value = noise((3,), rank, ord(letter)).to(device, wide, copy=True)
            self.register_buffer(name, value if letter in setup.buffers else None)
        has_norm = "n" in setup.buffers
        self.norm = nn.BatchNorm1d(3, affine=False, device=device, dtype=wide) if has_norm else None

    def forward(self, batch, used):
        if self.norm is not None:
            batch = batch + self.norm(batch)[0]
        if self.constant is not None:
            batch = batch + self.constant
        if self.average is not None:
            batch = batch + self.average
            self.average.lerp_(batch.detach().mean(0), 0.25)
        phase = batch[0].sum()
        total = phase + _terms(phase, [self.gain], used[:1], self.wide)
        for block, own in zip(self.blocks, (used[1:3], used[3:]), strict=True):
            total = block(total, phase, own)
        return total
