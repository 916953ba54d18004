"""The norm and the update on the CUDA kernels."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from shoal import _gpu
from shoal.optim._parameters import Piece


def measure_address(device: torch.device) -> int:
    """The kernel that C++ measures the reduced gradients with, or 0 for torch's operators."""
    return _gpu.kernels().MEASURE_ADDRESS if _gpu.has_kernels(torch.empty(0, device=device)) else 0


def measure(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    """A row with each one's sum of squares, and a row with its largest magnitude."""
    arrays = list(map(_array, gradients))
    room = gradients[0].new_empty(_gpu.kernels().room_to_measure(arrays), dtype=torch.uint8)
    results = room.new_empty((2, len(arrays)), dtype=torch.float64)
    with _gpu.queue_of(room.device) as queue:
        _gpu.kernels().measure(queue, arrays, room.data_ptr(), results.data_ptr())
    return results


def update(pieces: Sequence[Piece], factor: torch.Tensor, skip: torch.Tensor) -> Sequence[Piece]:
    """Returns the pieces that there is no kernel for."""
    if not _gpu.has_kernels(factor):
        return pieces
    others, groups = [], defaultdict(list)
    for piece in pieces:
        squares, has_amsgrad = piece.second_moment, piece.largest_second_moment is not None
        if squares is None or has_amsgrad or piece.weights.dtype not in _gpu.WIDE_TYPES:
            others.append(piece)
            continue
        state = map(_gpu.address_of, (piece.master, piece.first_moment, squares))
        place = piece.step, piece.parameter, piece.first_element
        row = (_array(piece.weights), _array(piece.gradient), *state, *place)
        groups[piece.settings, squares.dtype == torch.uint8].append(row)
    with _gpu.queue_of(factor.device) as queue:
        for group, rows in groups.items():
            _gpu.kernels().adam(queue, *group, factor.data_ptr(), skip.data_ptr(), rows)
    return others


def _array(tensor: torch.Tensor) -> tuple[int, int, int]:
    return tensor.data_ptr(), tensor.numel(), _gpu.code_of(tensor.dtype)
