"""Tensors that share a parameter's memory when the optimizer moves it.

Where a parameter has all of a Storage, the Storage moves, and so do they. This is for the rest.
"""

import contextlib
import gc
import inspect
from collections import defaultdict
from collections.abc import Iterator

import torch

from shoal._compat.tensors import forbid_access, is_held_natively
from shoal._native import native
from shoal.optim._living import living
from shoal.optim._parameters import describe, storage_address

_LEFT_BEHIND = (
    "shoal: this tensor shared its memory with several parameters, which the optimizer has moved "
    "apart. Make it again from the parameters, or clone it before making the optimizer."
)


@contextlib.contextmanager
def following(parameters: list[torch.Tensor]) -> Iterator[None]:
    """Around the move. Afterwards each alias follows its parameter, or raises when it is used."""
    suspects = defaultdict(list)
    for parameter in parameters:
        storage = parameter.untyped_storage()
        # The parameter and `storage` are two users.
        is_shared = parameter.numel() and native.storage_users(parameter) > 2
        if is_shared and (parameter.nbytes != storage.nbytes() or not storage.resizable()):
            suspects[storage_address(parameter)].append(parameter)
    moves = _plan(suspects) if suspects else []
    yield
    for alias, home, offset in moves:
        if home is None or offset % alias.element_size():
            forbid_access(alias, _LEFT_BEHIND)
        else:
            place = offset // alias.element_size(), alias.shape, alias.stride()
            alias.data = alias.new_empty(0).set_(home.untyped_storage(), *place)


def _plan(
    suspects: dict[int, list[torch.Tensor]],
) -> list[tuple[torch.Tensor, torch.Tensor | None, int]]:
    """Each alias, with the parameter that has all of it, if any, and its place there in bytes."""
    moves: list[tuple[torch.Tensor, torch.Tensor | None, int]] = []
    tensors = living(lambda kind: kind in (torch.Tensor, torch.nn.Parameter))
    for alias in tensors:
        try:
            sharers = suspects.get(storage_address(alias), []) if alias.numel() else []
        except RuntimeError:  # It has no plain memory.
            continue
        if not sharers or id(alias) in map(id, sharers):
            continue
        if sharers[0].nbytes == sharers[0].untyped_storage().nbytes():
            _refuse_export(alias, sharers[0], tensors)
            continue
        steps = sum(
            (size - 1) * stride for size, stride in zip(alias.shape, alias.stride(), strict=True)
        )
        length = (steps + 1) * alias.element_size()
        for parameter in sharers:
            offset = alias.data_ptr() - parameter.data_ptr()
            if -length < offset < parameter.nbytes:
                is_inside = offset >= 0 and offset + length <= parameter.nbytes
                moves.append((alias, parameter if is_inside else None, offset))
                break
    return moves


def _refuse_export(alias: torch.Tensor, parameter: torch.Tensor, ours: object) -> None:
    """NumPy keeps a tensor that nothing else refers to, and the address of its memory."""
    if is_held_natively(alias) or any(it is not ours for it in gc.get_referrers(alias)):
        return
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is not globals() and id(alias) in map(id, frame.f_locals.values()):
            return
    raise ValueError(
        f"shoal: a NumPy array shares the memory of {describe(parameter)}, and could not follow it "
        "into the optimizer's. Take the array after making the optimizer, or copy it."
    )
