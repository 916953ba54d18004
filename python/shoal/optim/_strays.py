"""Stops torch's optimizers from training a model's parameters apart on each rank.

Nothing of Shoal's averages a parameter that has joined the model after Shoal's optimizer was made,
or that has outlived it.
"""

import functools
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shoal._compat.modules import ignored_by_ddp
from shoal.optim._averager import is_averaged
from shoal.optim._eager import never_compiled
from shoal.optim._living import living_modules
from shoal.optim._parameters import describe, is_plain
from shoal.optim._stepping import SteppingOptimizer

_models: weakref.WeakKeyDictionary[nn.Module, weakref.ref[dist.ProcessGroup]]
_models = weakref.WeakKeyDictionary()
# The ids of the parameters that DistributedDataParallel had at each optimizer's first check.
_wrapped: weakref.WeakKeyDictionary[torch.optim.Optimizer, set[int]] = weakref.WeakKeyDictionary()


def watch(model: nn.Module, group: dist.ProcessGroup) -> None:
    _models[model] = weakref.ref(group)
    _watch_torch_optimizers()


@functools.cache
def _watch_torch_optimizers() -> None:
    register_optimizer_step_pre_hook(never_compiled(_before_step))


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if isinstance(optimizer, SteppingOptimizer) or not _models or not dist.is_initialized():
        return
    own = (p for group in optimizer.param_groups for p in group["params"])
    unknown = {p for p in own if p.requires_grad and is_plain(p) and not is_averaged(p)}
    for model, reference in list(_models.items()) if unknown else ():
        ignored = ignored_by_ddp(model)
        strays = [p for name, p in model.named_parameters() if p in unknown and name not in ignored]
        if strays and optimizer not in _wrapped:
            wrappers = (it for it in living_modules() if isinstance(it, DistributedDataParallel))
            _wrapped[optimizer] = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
        strays = [p for p in strays if id(p) not in _wrapped[optimizer]]
        if strays and (group := reference()):
            _require_alike(strays, group)


@torch.no_grad()
def _require_alike(strays: list[nn.Parameter], group: dist.ProcessGroup) -> None:
    """It is too late to average: the program may have clipped each rank's own gradients."""

    def summary(tensor: torch.Tensor | None) -> str:
        values = torch.zeros(()) if tensor is None else tensor.to_dense()
        return str([values.sum().item(), values.abs().sum().item()])  # As text, NaN equals NaN.

    everyones: list[list[str]] = [[]] * group.size()
    dist.all_gather_object(everyones, [summary(p) + summary(p.grad) for p in strays], group)
    for parameter, column in zip(strays, zip(*everyones, strict=True), strict=True):
        if len(set(column)) > 1:
            raise RuntimeError(
                f"shoal: {describe(parameter)} would train apart on each rank, since nothing "
                "averages its gradient. Give it to one of Shoal's optimizers, or make Shoal's "
                "optimizer when the model is complete and keep it. If the ranks are meant to "
                "differ, make that optimizer with sync_model=False."
            )
