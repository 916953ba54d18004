"""DistributedDataParallel's averaging, for parameters that torch's own optimizers train."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._compat.groups import has_backend
from shoal._compat.tensors import backward_call, call_after_backward, version_of
from shoal.optim import _registry
from shoal.optim._eager import never_compiled

_NONE, _SPARSE, _DENSE = range(3)
_CPU = torch.device("cpu")

# In the order they were made, which is the same on all ranks.
_averagers: weakref.WeakKeyDictionary["Averager", None] = weakref.WeakKeyDictionary()


class _Round(NamedTuple):
    """Whether any rank came from the end of a backward call, and whether any came from `settle`."""

    any_goes_on: int
    any_settles: int


class Averager:
    """Each backward call ends with a round in which the ranks average their new gradients.

    A rank that makes fewer backward calls joins the others' rounds from `settle`. What it lacks
    counts as zero, and a parameter that no rank used gets no gradient.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        owner: object = None,
        watch_backward: Callable[[], None] | None = None,
    ) -> None:
        """It leaves a parameter alone while one of Shoal's optimizers has it, other than `owner`.

        `watch_backward` is called during a backward call that reaches any of the parameters, and
        must have it end in `after_backward`.
        """
        self._watch_backward = watch_backward
        self._is_deferring = False
        self._group, self._owner = group, owner and weakref.ref(owner)
        self._hooks: dict[torch.Tensor, Any] = {}
        self._new: set[torch.Tensor] = set()
        # Each gradient, and its version, as the last round left it.
        self._averaged: dict[torch.Tensor, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._queued_call = self._averaged_call = -1
        self._any_settles = 0
        weakref.finalize(self, _remove, self._hooks)
        _averagers[self] = None

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        """Frozen ones are hooked too, since nothing would tell when they thaw."""
        hook = functools.partial(_note_gradient, weakref.ref(self))
        for parameter in parameters:
            can_train = parameter.is_floating_point() or parameter.is_complex()
            if can_train and not parameter.is_inference() and parameter not in self._hooks:
                is_trainable = parameter.requires_grad
                self._hooks[parameter] = (
                    parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
                )
                parameter.requires_grad_(is_trainable)
                _registry.add(self, [parameter], are_taken=False)
                _watch_torch_optimizers()

    def clear(self) -> None:
        _remove(self._hooks)
        self._hooks.clear()

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        before, self._is_deferring = self._is_deferring, True
        try:
            yield
        finally:
            self._is_deferring = before

    @never_compiled
    def after_backward(self) -> bool:
        """Returns False if some rank is known to have made its last backward call already."""
        call = backward_call()
        if not self._is_deferring and call != self._averaged_call and (trained := self._trained()):
            self._averaged_call = call
            self._any_settles = self._round(trained, goes_on=True).any_settles
        return not (self._any_settles and call == self._averaged_call)

    def settle(self) -> None:
        """Collective. Returns when no rank has a backward call or a gradient left to average."""
        if not (trained := self._trained()):
            return
        is_edited = False
        for parameter in trained:
            gradient, (earlier, version) = parameter.grad, self._averaged.get(parameter, (None, 0))
            if gradient is not None and (earlier is None or earlier() is not gradient):
                self._new.add(parameter)
            elif gradient is not None and parameter not in self._new:
                is_edited |= version_of(gradient) != version
        while self._round(trained, goes_on=False).any_goes_on:
            if is_edited:
                raise RuntimeError(
                    f"shoal: rank {self._group.rank()} clipped or edited its gradients after fewer "
                    "backward calls than another rank makes, so it had only a part of them."
                )

    def _trained(self) -> list[torch.Tensor]:
        owner = self._owner and self._owner()  # type: ignore[operator]
        trained = (parameter for parameter in self._hooks if parameter.requires_grad)
        return [p for p in trained if not _registry.is_held(p, other_than=owner)]

    def _note(self, parameter: torch.Tensor) -> None:
        self._new.add(parameter)
        if (call := backward_call()) != self._queued_call:
            self._queued_call = call
            if self._watch_backward:
                self._watch_backward()
            else:
                call_after_backward(self.after_backward)

    @torch.no_grad()
    def _round(self, trained: list[torch.Tensor], goes_on: bool) -> _Round:
        mine = [_layout_of(p.grad) if p in self._new else _NONE for p in trained]
        self._new.clear()
        device = _CPU if has_backend(self._group, _CPU) else trained[0].device
        flags = torch.tensor([goes_on, not goes_on, *mine], dtype=torch.int8, device=device)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        any_goes_on, any_settles, *layouts = flags.tolist()
        for parameter, layout in zip(trained, layouts, strict=True):
            if layout == _NONE:
                continue
            if parameter.grad is None:
                zeros = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
                parameter.grad = zeros.to_sparse(1) if layout == _SPARSE else zeros
            elif layout == _DENSE:
                parameter.grad = parameter.grad.to_dense()
            self._add_up(parameter.grad.div_(self._group.size()))
            self._averaged[parameter] = weakref.ref(parameter.grad), version_of(parameter.grad)
        return _Round(any_goes_on, any_settles)

    def _add_up(self, tensor: torch.Tensor) -> None:
        """NCCL takes no sparse or transposed tensor."""
        stays = tensor.is_cpu or (has_backend(self._group, tensor.device) and not tensor.is_sparse)
        copy = tensor if stays else tensor.cpu()
        copy = copy if copy.is_sparse else copy.contiguous()
        dist.all_reduce(copy, group=self._group)
        if copy is not tensor:
            tensor.copy_(copy.to(tensor.device))


def is_averaged(parameter: torch.Tensor) -> bool:
    return _registry.is_held(parameter) or any(parameter in it._hooks for it in _averagers)


def _layout_of(gradient: torch.Tensor | None) -> int:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _note_gradient(owner: weakref.ref[Averager], parameter: torch.Tensor) -> None:
    if averager := owner():
        averager._note(parameter)


def _remove(hooks: dict[torch.Tensor, Any]) -> None:
    for hook in hooks.values():
        hook.remove()


@functools.cache
def _watch_torch_optimizers() -> None:
    def settle_first(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for averager in list(_averagers):
            own = (p for group in optimizer.param_groups for p in group["params"])
            if averager._owner is None and any(
                p in averager._hooks and not _registry.is_held(p) for p in own
            ):
                averager.settle()

    register_optimizer_step_pre_hook(never_compiled(settle_first))
