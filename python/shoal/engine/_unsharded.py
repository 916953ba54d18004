"""Data-parallel training with a torch optimizer that shoal.optim has no kernel for."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from shoal._compat.groups import has_backend
from shoal._compat.tensors import local_part, tree_map_only
from shoal._native import native
from shoal.engine._ranks import Ranks
from shoal.engine._split_model import whole
from shoal.optim import _groups, _loss_scale, _registry
from shoal.optim._averager import Averager
from shoal.optim._passes import adopt_edits
from shoal.optim._stepping import SteppingOptimizer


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


class UnshardedOptimizer(SteppingOptimizer):
    """Adds to `inner` what a ShardedOptimizer has: averaging, masters, clipping and skipping.

    Every rank keeps all of the gradients and the state, except of parameters that are DTensors.
    """

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        ranks: Ranks,
        max_grad_norm: float | None,
        scales_loss: bool,
    ) -> None:
        # Optimizer.__init__ would make groups and state, and these are `inner`'s.
        self.inner, self.max_grad_norm = inner, max_grad_norm
        self.process_group, self._scales_loss = ranks.group, scales_loss
        self._rank = ranks.rank
        this = weakref.proxy(self)
        rule = native.ForeignRule(
            lambda: this._replicated, lambda: this._squares(), lambda factor: this._update(factor)
        )
        hosts = _groups.native_ranks(_groups.for_hosts(ranks.group), ranks.group)
        self._native = native.replicated_optimizer(hosts, rule)
        takes_all = has_backend(ranks.device_group, torch.device("cpu"))
        self._averager = Averager(ranks.device_group if takes_all else ranks.group, owner=self)
        self._parameters = []
        self._replicated: list[torch.Tensor] = []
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
        replicated = [weight for weight in weights if not isinstance(weight, DTensor)]
        self._replicated += replicated
        _registry.add(self, weights, are_taken=False)
        self._averager.add(
            replicated if self.process_group and self.process_group.size() > 1 else []
        )
        replace_parameters(self.inner, self._masters)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.inner.add_param_group(param_group)
        self._take(param_group["params"])

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward calls inside this send nothing; the next one outside does, or else `step`."""
        return self._averager.deferring()

    _accumulating = no_sync

    def zero_grad(self, set_to_none: bool = True) -> None:
        for weight in self._parameters:
            weight.grad = None

    def step(self) -> None:  # type: ignore[override]
        self._averager.settle()
        self._step([], self._replicated, rule_is_python=True)
        self._review_last_step()

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._parameters if weight.grad is not None]

    def _squares(self) -> float:
        """This rank's part of the whole gradient's sum of squares."""
        norms = [
            torch.linalg.vector_norm(local_part(it.coalesce().values() if it.is_sparse else it))
            for it in self._gradients()
            if isinstance(it, DTensor) or self._rank == 0
        ]
        return sum(norm.item() ** 2 for norm in norms)

    def _update(self, clip_factor: float) -> None:
        for gradient in self._gradients() if clip_factor < 1 else ():
            gradient.mul_(clip_factor)
        for weight, master in self._masters.items():
            adopt_edits(master, weight)
            master.grad = weight.grad
        self.inner.step()
        for weight, master in self._masters.items():
            weight.copy_(master)
            master.grad = None

    def state_dict(self) -> dict[str, Any]:
        """With whole tensors, which any number of ranks can load. Collective at stage 3."""
        state = {
            **self.inner.state_dict(),
            "kind": type(self.inner).__name__,
            "shapes": self._shapes(),
            "masters": list(self._masters.values()),
            "counters": self._counters,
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
        self._counters = state_dict["counters"]
