"""The update rules on a device's memory, in torch's operators.

None waits for the device. All tensors of a call are on one device, and are flat and contiguous,
with any alignment and any length, zero included. Work goes to the current stream.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shoal._compat.optimizers import (
    foreach_copy_,
    fused_adam_,
    fused_adamw_,
    fused_sgd_,
)
from shoal.optim import _kernels, _packing
from shoal.optim._parameters import Piece as Piece

# About how many elements are updated at a time, which bounds the temporary memory.
_BATCH = 2**16 * _packing.BLOCK


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def update(pieces: Sequence[Piece], factor: torch.Tensor, skip: torch.Tensor) -> None:
    """Updates by `factor` times the gradients, which stay as they are.

    `factor` is a float64 scalar. `skip` is a float32 scalar: 0, or 1 to change no value.
    """
    alike: dict[object, list[Piece]] = defaultdict(list)
    for piece in _kernels.update(pieces, factor, skip):
        alike[id(piece.settings), piece.step, piece.weights.dtype] += _cut(piece)
    for parts in alike.values():
        batch, count = [], 0
        for part in parts:
            batch.append(part)
            count += len(part.weights)
            if count >= _BATCH or part is parts[-1]:
                _update_alike(batch, factor, skip)
                batch, count = [], 0


def adopt_edits(master: torch.Tensor, weights: torch.Tensor) -> None:
    """A weight that is not its master's rounding has been edited or loaded, and replaces it."""
    master.copy_(torch.where(master.to(weights.dtype) == weights, master, weights))


def _cut(piece: Piece) -> Iterator[Piece]:
    def part_of(tensor: torch.Tensor, first: int) -> torch.Tensor:
        size = _packing.size_of if tensor.dtype == torch.uint8 else int
        return tensor[size(first) : size(first + _BATCH)]

    if 0 < len(piece.weights) <= _BATCH:
        yield piece
        return
    tensors = {name: value for name, value in piece._asdict().items() if torch.is_tensor(value)}
    for first in range(0, len(piece.weights), _BATCH):
        parts: dict[str, Any] = {name: part_of(value, first) for name, value in tensors.items()}
        yield piece._replace(first_element=piece.first_element + first, **parts)


def _update_alike(pieces: list[Piece], factor: torch.Tensor, skip: torch.Tensor) -> None:
    def column(name: str) -> list[torch.Tensor]:
        return [tensor for piece in pieces if (tensor := getattr(piece, name)) is not None]

    settings, step = pieces[0].settings, pieces[0].step
    weights, masters = column("weights"), column("master")
    counts = list(map(len, weights))
    scaled = torch.cat(column("gradient")).to(wide_type(weights[0].dtype)).mul_(factor)
    for master, narrow in zip(masters, weights, strict=False):
        adopt_edits(master, narrow)
    operands = masters or weights, scaled.split(counts)
    common = {
        "lr": settings.learning_rate,
        "weight_decay": settings.weight_decay,
        "maximize": settings.maximize,
        "found_inf": skip,
    }
    means, squares = column("first_moment"), column("second_moment")
    if not squares:
        fused_sgd_(
            *operands,
            means,
            momentum=settings.beta1,
            dampening=settings.dampening,
            nesterov=settings.nesterov,
            is_first_step=step == 1 and bool(means),
            **common,
        )
    else:
        is_packed = squares[0].dtype == torch.uint8
        if is_packed:
            means = list(map(_packing.FIRST_MOMENT.unpack, means, counts))
            squares = list(map(_packing.SECOND_MOMENT.unpack, squares, counts))
        (fused_adamw_ if settings.decoupled_decay else fused_adam_)(
            *operands,
            means,
            squares,
            column("largest_second_moment"),
            [torch.full_like(skip, step)] * len(pieces),
            beta1=settings.beta1,
            beta2=settings.beta2,
            eps=settings.epsilon,
            amsgrad=settings.amsgrad,
            **common,
        )
        for piece, mean, square in zip(pieces, means, squares, strict=True) if is_packed else ():
            _pack_moments(piece, mean, square)
    if masters:
        foreach_copy_(weights, masters)


def _pack_moments(piece: Piece, mean: torch.Tensor, square: torch.Tensor) -> None:
    """With the limits and the seeds of kernels::update_packed."""
    assert piece.first_moment is not None and piece.second_moment is not None
    seeds = _packing.seeds_for(piece.parameter, piece.step)
    mean, square = mean.clamp_(-(2.0**60), 2.0**60), square.clamp_(max=2.0**120)
    _packing.FIRST_MOMENT.pack(mean, piece.first_moment, seeds, piece.first_element)
    _packing.SECOND_MOMENT.pack(square, piece.second_moment, seeds >> 32, piece.first_element)
