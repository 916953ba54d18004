"""The optimizers' arguments, which are torch's."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from shoal._native import native
from shoal.optim._base import ShardedOptimizer


def _checked(kind: Callable[..., torch.optim.Optimizer], **arguments: Any) -> dict[str, Any]:
    """The defaults of torch's own optimizer for these arguments, which it validates."""
    if arguments.pop("differentiable"):
        raise ValueError("shoal: differentiable=True needs torch.optim; our update is not traced")
    defaults = kind([torch.zeros(1)], **arguments).defaults
    return dict(defaults)


class Adam(ShardedOptimizer):
    """`torch.optim.Adam`, with the options of `ShardedOptimizer`.

    `foreach`, `fused` and `capturable` choose among torch's implementations, and have no effect.

    state: "float8" keeps the two moments in 8 bits each.
    """

    _shows_steps = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state: Literal["float8"] | None = None,
        **options: Any,
    ) -> None:
        if state not in (None, "float8"):
            raise ValueError(f'shoal: state is {state!r}, not "float8" or None')
        self._packed_names = ("exp_avg", "exp_avg_sq") if state else ()
        defaults = _checked(
            torch.optim.Adam,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            differentiable=differentiable,
            decoupled_weight_decay=decoupled_weight_decay,
        )
        super().__init__(params, defaults, **options)

    def _settings(self, group: dict[str, Any]) -> object:
        numbers = group["lr"], group["weight_decay"], *group["betas"], group["eps"]
        flags = group["decoupled_weight_decay"], group["amsgrad"], group["maximize"]
        return native.UpdateSettings.adam(*map(float, numbers), *map(bool, flags))

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]


class AdamW(Adam):
    """`torch.optim.AdamW`, with the options of `ShardedOptimizer`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )


class SGD(ShardedOptimizer):
    """`torch.optim.SGD`, with the options of `ShardedOptimizer`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = _checked(
            torch.optim.SGD,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, defaults, **options)

    def _settings(self, group: dict[str, Any]) -> object:
        numbers = group["lr"], group["weight_decay"], group["momentum"], group["dampening"]
        flags = group["nesterov"], group["maximize"]
        return native.UpdateSettings.sgd(*map(float, numbers), *map(bool, flags))

    def _state_names(self, group: dict[str, Any]) -> list[str]:
        return ["momentum_buffer"]
