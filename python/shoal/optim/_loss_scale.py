"""Loss scales, and the steps that are skipped when a gradient overflows."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shoal._native import native
from shoal.optim._placeholder import ShardedGradient

MOST_SKIPPED_STEPS = 50

_log = logging.getLogger("shoal")
_COUNTERS = ("loss_scale", "overflows", "skipped", "skipped_in_a_row", "good_in_a_row")

#: Each optimizer's parameters whose gradients stay in .grad. The native hooks unscale the others.
plain_parameters: WeakKeyDictionary[object, Sequence[torch.Tensor]] = WeakKeyDictionary()


@contextlib.contextmanager
def undoing(scale: float) -> Iterator[None]:
    """Takes the scale out of the gradients of every Shoal optimizer that backward reaches."""
    earlier = {
        parameter: parameter.grad
        for parameters in plain_parameters.values()
        for parameter in parameters
        if not isinstance(parameter.grad, ShardedGradient)
    }
    for parameter in earlier:
        parameter.grad = None
    native.set_backward_scale(scale)
    try:
        yield
    finally:
        native.set_backward_scale(1)
        for parameter, before in earlier.items():
            if parameter.grad is None:
                parameter.grad = before
            elif not isinstance(parameter.grad, ShardedGradient):  # A newer optimizer has it.
                added = parameter.grad / scale
                parameter.grad = added if before is None else before + added


def report_skip(guard: Any, most_in_a_row: int, scales_loss: bool, is_first_rank: bool) -> None:
    if guard.skipped_in_a_row >= most_in_a_row:
        raise RuntimeError(
            f"shoal: the gradient has not been finite for {guard.skipped_in_a_row} steps in a "
            "row, so nothing is being learnt. Look for NaN or infinity in the data and the "
            "loss, or lower the learning rate."
        )
    if is_first_rank:
        scale = f"; the loss scale is now {guard.loss_scale:g}" if scales_loss else ""
        _log.warning(
            "shoal: skipped a step whose gradient is not finite (%d so far)%s", guard.skipped, scale
        )


def counters_of(guard: Any) -> dict[str, float]:
    return {name: getattr(guard, name) for name in _COUNTERS}


def restore_counters(guard: Any, counters: dict[str, float]) -> None:
    for name in _COUNTERS:
        # A scale that was chosen, or absent, stays as it is.
        if name != "loss_scale" or guard.scale_is_dynamic:
            setattr(guard, name, counters.get(name, 0))
