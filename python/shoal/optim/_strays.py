"""Finds parameters that torch's optimizers would train apart on each rank.

They joined a model after Shoal's optimizer was made, or that optimizer has gone.
"""

import functools
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._compat.modules import ignored_by_ddp
from shoal._compat.tensors import version_of
from shoal._native import native
from shoal.optim._averager import Averager, is_averaged
from shoal.optim._eager import never_compiled
from shoal.optim._parameters import describe, is_plain
from shoal.optim._stepping import SteppingOptimizer

_Model = tuple[weakref.ref[dist.ProcessGroup], weakref.ref[Averager]]
_models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
# Each averager lives as long as an optimizer that has needed it.
_kept: weakref.WeakKeyDictionary[torch.optim.Optimizer, Averager] = weakref.WeakKeyDictionary()


def watch(model: nn.Module, group: dist.ProcessGroup, averager: Averager) -> None:
    """Strays go to `averager`, for as long as it lives."""
    _models[model] = weakref.ref(group), weakref.ref(averager)
    _watch_torch_optimizers()


@functools.cache
def _watch_torch_optimizers() -> None:
    register_optimizer_step_pre_hook(never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if isinstance(optimizer, SteppingOptimizer) or not _models or not dist.is_initialized():
        return
    own = (p for group in optimizer.param_groups for p in group["params"])
    unknown = {p for p in own if p.requires_grad and is_plain(p) and not is_averaged(p)}
    for model, (group_ref, averager_ref) in list(_models.items()) if unknown else ():
        ignored = ignored_by_ddp(model)
        strays = [p for name, p in model.named_parameters() if p in unknown and name not in ignored]
        if strays and (group := group_ref()):
            _require_alike(strays, group)
            averager = averager_ref() or _kept.setdefault(optimizer, Averager(group))
            averager.add(strays)
            averager.settle()
            unknown.difference_update(strays)


def _require_alike(strays: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """It is too late to average gradients that have been clipped, or made from other weights."""

    def digest(tensor: torch.Tensor | None) -> int:
        return 0 if tensor is None else int(native.digest_of(tensor.detach().to_dense().cpu()))

    mine = [(digest(p), digest(p.grad), p.grad is not None and version_of(p.grad)) for p in strays]
    everyones: list[list[tuple[int, int, int]]] = [[]] * group.size()
    dist.all_gather_object(everyones, mine, group)
    for parameter, column in zip(strays, zip(*everyones, strict=True), strict=True):
        weights, gradients, versions = map(set, zip(*column, strict=True))
        if len(weights) > 1 or (len(gradients) > 1 and any(versions)):
            raise RuntimeError(
                f"shoal: {describe(parameter)} would train apart on each rank. It joined the model "
                "after Shoal's optimizer was made, or that optimizer has been deleted. Make "
                "Shoal's optimizer after the model is complete and keep it, or wrap the model in "
                "DistributedDataParallel."
            )
