"""Torch's optimizers, and the operators that they are made of."""

from typing import TypeVar

import torch

F = TypeVar("F")

foreach_copy_ = torch._foreach_copy_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_


class PreparedOptimizer(torch.optim.Optimizer):
    """One that Accelerate does not wrap."""

    _is_accelerate_prepared = True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_as_watched(step: F) -> F:
    """Schedulers then do not wrap this method, nor warn that their wrapper is gone."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    return step


def forget_scheduler(optimizer: torch.optim.Optimizer) -> None:
    """Removes a scheduler's wrapper of `step`, which is bound to the object that it was put on."""
    if hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        del optimizer.step


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Its schedulers then do not warn that they are stepped before it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
