"""Data-parallel training with a torch optimizer that shoal.optim has no kernel for."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from shoal._compat.tensors import local_part, tree_map_only
from shoal._native import native
from shoal.engine._ranks import Ranks
from shoal.engine._split_model import whole
from shoal.optim import _loss_scale, _registry
from shoal.optim._passes import adopt_edits

_NONE, _SPARSE, _DENSE = range(3)


def replace_parameters(
    optimizer: torch.optim.Optimizer, replacements: Mapping[torch.Tensor, torch.Tensor]
) -> None:
    """Makes the optimizer, with any state that it has, train other tensors of the same shapes."""
    for group in optimizer.param_groups:
        group["params"] = [replacements.get(old, old) for old in group["params"]]
    for old in [old for old in optimizer.state if old in replacements]:
        optimizer.state[replacements[old]] = _state_for(replacements[old], optimizer.state.pop(old))


def _state_for(parameter: torch.Tensor, state: dict[str, Any]) -> dict[str, Any]:
    def place(value: torch.Tensor) -> torch.Tensor:
        if isinstance(value, DTensor) or value.shape != parameter.shape or not value.dim():
            return value
        value = value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)
        if not isinstance(parameter, DTensor):
            return value
        mesh, placements = parameter.device_mesh, parameter.placements
        return distribute_tensor(value, mesh, placements, src_data_rank=None)

    placed: dict[str, Any] = tree_map_only(torch.Tensor, place, state)
    return placed


class UnshardedOptimizer(torch.optim.Optimizer):
    """Adds to `inner` what a ShardedOptimizer has: averaging, masters, clipping and skipping.

    Every rank keeps all of the gradients and the state, except of parameters that are DTensors.
    """

    grad_norm: float | None = None
    clip_factor: float | None = None
    max_skipped_steps = _loss_scale.MOST_SKIPPED_STEPS

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        ranks: Ranks,
        max_grad_norm: float | None,
        scales_loss: bool,
    ) -> None:
        # Optimizer.__init__ would make groups and state, and these are `inner`'s.
        self.inner, self.max_grad_norm = inner, max_grad_norm
        self._ranks, self._scales_loss = ranks, scales_loss
        self._guard = native.StepGuard()
        self._parameters: list[torch.Tensor] = []
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        self._take([weight for group in inner.param_groups for weight in group["params"]])

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def _take(self, weights: list[torch.Tensor]) -> None:
        narrow = [w for w in weights if w.dtype in (torch.float16, torch.bfloat16)]
        for weight in narrow:
            weight.grad_dtype = torch.float32
            self._masters[weight] = weight.detach().float()
        self._parameters += weights
        _registry.add(self, weights, are_taken=False)
        replace_parameters(self.inner, self._masters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)
        self._take(param_group["params"])

    @property
    def loss_scale(self) -> float:
        return float(self._guard.loss_scale)

    @property
    def skipped_steps(self) -> int:
        return int(self._guard.skipped)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        if not self._scales_loss:
            loss.backward(**options)
            return
        _loss_scale.backward(loss, self.loss_scale, **options)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Gradients are averaged in `step` anyway."""
        return contextlib.nullcontext()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self._parameters:
            weight.grad = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._average()
        gradients = [weight.grad for weight in self._parameters if weight.grad is not None]
        self.grad_norm = self._norm(gradients)
        self.clip_factor = min(1.0, (self.max_grad_norm or math.inf) / (self.grad_norm + 1e-6))
        self._guard.record(math.isfinite(self.grad_norm))
        if not math.isfinite(self.grad_norm):
            if self._ranks.rank == 0:
                _loss_scale.log_skip(self._guard, self._scales_loss)
            _loss_scale.refuse_long_run(self._guard, self.max_skipped_steps)
            return
        for gradient in gradients if self.clip_factor < 1 else ():
            gradient.mul_(self.clip_factor)
        for weight, master in self._masters.items():
            adopt_edits(master, weight)
            master.grad = weight.grad
        self.inner.step()
        for weight, master in self._masters.items():
            weight.copy_(master)
            master.grad = None

    def _average(self) -> None:
        """What a rank lacks counts as zero, and a parameter that no rank used gets no gradient."""
        weights = [weight for weight in self._parameters if not isinstance(weight, DTensor)]
        mine = [
            _NONE if weight.grad is None else _SPARSE if weight.grad.is_sparse else _DENSE
            for weight in weights
        ]
        layouts = torch.tensor(mine, dtype=torch.int8, device="cpu")
        dist.all_reduce(layouts, dist.ReduceOp.MAX, self._ranks.group)
        for weight, layout in zip(weights, layouts.tolist(), strict=True):
            if layout == _NONE:
                continue
            if weight.grad is None:
                zeros = torch.zeros_like(self._masters.get(weight, weight))
                weight.grad = zeros.to_sparse(1) if layout == _SPARSE else zeros
            elif layout == _DENSE:
                weight.grad = weight.grad.to_dense()
            self._ranks.in_place(dist.all_reduce, weight.grad)
            weight.grad /= self._ranks.size

    def _norm(self, gradients: list[torch.Tensor]) -> float:
        # All ranks add the same terms in the same order, so they clip and skip alike.
        squares = torch.zeros((), dtype=torch.float64, device=self._ranks.device)
        for gradient in gradients:
            if isinstance(gradient, DTensor) or self._ranks.rank == 0:
                values = gradient.coalesce().values() if gradient.is_sparse else gradient
                squares += torch.linalg.vector_norm(local_part(values)).double().square()
        dist.all_reduce(squares, group=self._ranks.device_group)
        return math.sqrt(squares.item())

    def state_dict(self) -> dict[str, Any]:
        """With whole tensors, which any number of ranks can load. Collective at stage 3."""
        state = {
            **self.inner.state_dict(),
            "kind": type(self.inner).__name__,
            "shapes": self._shapes(),
            "masters": list(self._masters.values()),
            "counters": _loss_scale.counters_of(self._guard),
        }
        gathered: dict[str, Any] = tree_map_only(torch.Tensor, whole, state)
        return gathered

    def _shapes(self) -> list[list[torch.Size]]:
        return [[weight.shape for weight in group["params"]] for group in self.inner.param_groups]

    def check_state_dict(self, state_dict: dict[str, Any]) -> None:
        kind = type(self.inner).__name__
        if state_dict["kind"] != kind:
            raise ValueError(f"the state is of {state_dict['kind']}, and the optimizer is {kind}")
        masters = [master.shape for master in state_dict["masters"]]
        if (state_dict["shapes"], masters) != (self._shapes(), [w.shape for w in self._masters]):
            raise ValueError("the state is of an optimizer with other parameters or groups")
        _loss_scale.complete_counters(state_dict["counters"])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.check_state_dict(state_dict)
        self.inner.load_state_dict({key: state_dict[key] for key in ("state", "param_groups")})
        for parameter, state in self.inner.state.items():
            self.inner.state[parameter] = _state_for(parameter, state)
        for master, saved in zip(self._masters.values(), state_dict["masters"], strict=True):
            master.copy_(_state_for(master, {"master": saved})["master"])
        _loss_scale.restore_counters(self._guard, state_dict["counters"])
