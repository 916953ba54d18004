"""The gradients between two updates, and which calls of zero_grad() can clear them.

From stage 2 on, DeepSpeed moves every gradient out of `.grad` during backward, and at stage 1 it
does so at the boundary. Scripts that clear `.grad` before each micro-batch rely on that. Here the
gradients stay in `.grad`, so those that DeepSpeed would have moved are held, and are put back
wherever something has cleared them.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal.engine._config import Config
from shoal.engine._optimizers import Optimizer


class Gradients:
    """None of its methods reads a gradient's values."""

    def __init__(self, config: Config, model: nn.Module, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        # With no config, a Trainer follows DDP and torch.optim.
        self._follows_deepspeed = config.is_deepspeeds
        self._stage = config["zero_optimization.stage"] if config.is_deepspeeds else 0
        self._has_masters = config.dtype != torch.float32
        # For another type than the weights', stage 1 accumulates outside .grad too.
        has_own_type = config["data_types.grad_accum_dtype"] not in (None, config.dtype)
        self._is_always_held = self._stage >= 2 or (self._stage == 1 and has_own_type)
        self._is_reduced = False
        self._held: dict[torch.Tensor, torch.Tensor] = {}
        for module in model.modules() if self._stage else ():
            if next(module.parameters(), None) is not None:
                vars(module)["zero_grad"] = _ZeroGrad(module, self)

    @property
    def exist(self) -> bool:
        return any(parameter.grad is not None for parameter in self._optimizer._parameters)

    @property
    def are_held(self) -> bool:
        return bool(self._held)

    def put_back(self) -> None:
        """Undoes any clearing, and lets go, since a reference to a sharded gradient has a cost."""
        for parameter, gradient in self._held.items():
            if parameter.grad is None:
                parameter.grad = gradient
        self._held = {}

    def hold(self, has_reduced: bool = False) -> None:
        """`has_reduced` says that a backward call has just ended at a boundary."""
        self._is_reduced |= has_reduced and self._stage > 0
        if self._is_always_held or self._is_reduced:
            self.put_back()
            parameters = self._optimizer._parameters
            self._held = {p: gradient for p in parameters if (gradient := p.grad) is not None}

    def fill_unused(self) -> None:
        """DeepSpeed updates a parameter that no rank used as one whose gradient is zero."""
        optimizer = self._optimizer
        unused = [p for p in optimizer._parameters if p.grad is None and p.requires_grad]
        if unused and self._follows_deepspeed and (self._stage == 3 or self.exist):
            is_sparse = isinstance(getattr(optimizer, "inner", None), torch.optim.SparseAdam)
            for parameter in () if is_sparse else unused:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)

    def discard(self) -> None:
        self._held, self._is_reduced = {}, False
        for parameter in self._optimizer._parameters:
            parameter.grad = None

    # What each of the zero_grad methods does.

    def clear_in_module(self, zero_grad: Callable[[], None]) -> None:
        self.hold()
        for parameter in self._held:
            parameter.grad = None
        try:
            zero_grad()
        finally:
            self.hold()

    def clear_in_optimizer(self, set_to_none: bool = True) -> None:
        if self._stage == 3:
            self.discard()
        elif self._stage < 2 and not self._is_reduced:
            self.put_back()
            kind: Any = type(self._optimizer)  # The object's own method leads here.
            kind.zero_grad(self._optimizer, set_to_none)
        else:
            self.hold()

    def clear_in_scripts_optimizer(self, set_to_none: bool = True) -> None:
        """Wherever DeepSpeed wraps that optimizer, it has only copies of the parameters."""
        if not self._follows_deepspeed or not (self._stage or self._has_masters):
            self.clear_in_optimizer(set_to_none)


class _ZeroGrad:
    """Takes the place of one module's method, for as long as the engine lives."""

    def __init__(self, module: nn.Module, gradients: Gradients) -> None:
        self._module, self._gradients = weakref.ref(module), weakref.ref(gradients)

    def _inherited(self, *arguments: Any, **named: Any) -> Callable[[], None]:
        module: Any = self._module()
        return functools.partial(type(module).zero_grad, module, *arguments, **named)

    def __call__(self, *arguments: Any, **named: Any) -> None:
        zero_grad, gradients = self._inherited(*arguments, **named), self._gradients()
        zero_grad() if gradients is None else gradients.clear_in_module(zero_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module belongs to no engine."""
        module: Any = self._module()
        return functools.partial, (type(module).zero_grad, module)
