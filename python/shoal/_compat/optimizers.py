"""Torch's optimizers, and the operators that they are made of."""

import torch

foreach_copy_ = torch._foreach_copy_
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_


class PreparedOptimizer(torch.optim.Optimizer):
    """One that Accelerate does not wrap."""

    _is_accelerate_prepared = True


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Its schedulers then do not warn that they are stepped before it."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
