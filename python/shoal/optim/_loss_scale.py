"""Loss scales, and the steps that are skipped when a gradient overflows."""

import logging
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shoal._native import native
from shoal.optim import _registry

MOST_SKIPPED_STEPS = 50

_log = logging.getLogger("shoal")
_COUNTERS = ("loss_scale", "overflows", "skipped", "skipped_in_a_row", "good_in_a_row")


def backward(loss: torch.Tensor, scale: float | torch.Tensor, **options: Any) -> None:
    """Scales the loss, and takes the scale out of every gradient that the call makes."""

    def scale_for(tensor: torch.Tensor) -> float | torch.Tensor:
        return scale.to(tensor.device) if isinstance(scale, torch.Tensor) else scale

    # FSDP2 reduces gradients in their own type before it shows them, so they stay scaled till then.
    known = _registry.with_ordinary_gradients()
    earlier = {p: p.grad for p in known if isinstance(p, DTensor)}
    leaves = [p for p in known if p not in earlier]
    for parameter in earlier:
        parameter.grad = None
    scaled = loss * scale_for(loss)
    try:
        native.run_scaled_backward(
            lambda: scaled.backward(**options),
            *((1, scale) if isinstance(scale, torch.Tensor) else (scale, None)),
            leaves,
            None if earlier else scaled,
        )
    finally:
        for parameter, before in earlier.items():
            if parameter.grad is None:
                parameter.grad = before
            else:
                added = parameter.grad / scale_for(parameter)
                parameter.grad = added if before is None else before + added


def log_skip(guard: Any, scales_loss: bool) -> None:
    scale = f"; the loss scale is now {guard.loss_scale:g}" if scales_loss else ""
    _log.warning(
        "shoal: skipped a step whose gradient is not finite (%d so far)%s", guard.skipped, scale
    )


def refuse_long_run(guard: Any, most_in_a_row: int) -> None:
    if guard.skipped_in_a_row >= max(most_in_a_row, 1):
        raise RuntimeError(
            f"shoal: the gradient has not been finite for {guard.skipped_in_a_row} steps in a "
            "row, so nothing is being learnt. Look for NaN or infinity in the data and the "
            "loss, or lower the learning rate."
        )


def counters_of(guard: Any) -> dict[str, float]:
    return {name: getattr(guard, name) for name in _COUNTERS}


def complete_counters(counters: dict[str, float]) -> dict[str, float]:
    """Saved counters, checked. Only `overflows` may be left out."""
    counters = {"overflows": 0, **counters}
    if missing := [name for name in _COUNTERS if name not in counters]:
        raise ValueError(f"shoal: the optimizer's saved counters lack {', '.join(missing)}")
    return counters


def restore_counters(guard: Any, counters: dict[str, float]) -> None:
    counters = complete_counters(counters)
    for name in _COUNTERS:
        # A scale that was chosen, or absent, stays as it is.
        if name != "loss_scale" or guard.scale_is_dynamic:
            setattr(guard, name, counters[name])
