"""From a config's or a script's optimizer to one that trains on all ranks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

import shoal.optim
from shoal._compat.optimizers import has_step_hooks, mark_as_stepped
from shoal.engine._config import Config
from shoal.engine._ranks import Ranks
from shoal.engine._scripts_optimizer import ScriptsOptimizer, twin_of
from shoal.engine._unsharded import UnshardedOptimizer
from shoal.optim import ShardedOptimizer
from shoal.optim._parameters import find_fault, find_stray

Optimizer = ShardedOptimizer | UnshardedOptimizer
Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]]
ClientOptimizer = torch.optim.Optimizer | Callable[[Any], torch.optim.Optimizer] | None

_KERNELS: dict[type, Callable[..., ShardedOptimizer]] = {
    torch.optim.Adam: shoal.optim.Adam,
    torch.optim.AdamW: shoal.optim.AdamW,
    torch.optim.SGD: shoal.optim.SGD,
}


def torch_optimizer(
    config: Config, client: ClientOptimizer, parameters: Parameters
) -> torch.optim.Optimizer | None:
    """What one process would train with."""
    if client is None:
        return _from_config(config, parameters)
    optimizer = client(list(parameters)) if callable(client) else client
    if isinstance(optimizer, ScriptsOptimizer):
        raise ValueError("shoal: this optimizer belongs to another engine. Make a new one.")
    if isinstance(optimizer, ShardedOptimizer) or not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"shoal: optimizer is a {type(optimizer).__module__}.{type(optimizer).__name__}. Give "
            "a plain torch optimizer, such as torch.optim.AdamW; the engine shards it."
        )
    return optimizer


def _from_config(config: Config, parameters: Parameters) -> torch.optim.Optimizer | None:
    if not (choice := config.choice("optimizer")):
        return None
    kind, params = choice
    if kind in ("Adam", "AdamW"):
        kind = "AdamW" if params.pop("adam_w_mode", True) else kind
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)
    try:
        optimizer: torch.optim.Optimizer = getattr(torch.optim, kind)(list(parameters), **params)
    except (TypeError, ValueError) as error:
        raise config.error(f"cannot make the optimizer {kind}: {error}") from None
    return optimizer


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def why_not_sharded(optimizer: torch.optim.Optimizer) -> str | None:
    name = type(optimizer).__name__
    if type(optimizer) not in _KERNELS or optimizer.defaults["differentiable"]:
        return f"there is no kernel for {name}"
    if optimizer.state:
        return f"this {name} already has state"
    if has_step_hooks(optimizer):
        return f"this {name} has step hooks"
    fault = next(filter(None, map(find_fault, parameters_of(optimizer))), None)
    return f"a parameter {fault}" if fault else find_stray(parameters_of(optimizer))


def _scale_for(optimizer: torch.optim.Optimizer, config: Config, ranks: Ranks) -> float | str:
    types = {parameter.dtype for parameter in parameters_of(optimizer) if parameter.requires_grad}
    types.add(config.dtype)
    if config["torch_autocast.enabled"]:
        types.add(config["torch_autocast.dtype"] or torch.get_autocast_dtype(ranks.device.type))
    return (config["fp16.loss_scale"] or "dynamic") if torch.float16 in types else 1


def distribute(optimizer: torch.optim.Optimizer, config: Config, ranks: Ranks) -> Optimizer:
    """The result takes over the groups and the state of `optimizer`, and never calls it."""
    scale = _scale_for(optimizer, config, ranks)
    max_norm = config["gradient_clipping"] or None

    result: Optimizer
    if why_not_sharded(optimizer):
        inner = twin_of(optimizer)
        mark_as_stepped(inner)
        result = UnshardedOptimizer(inner, ranks, max_norm, scales_loss=scale != 1)
    else:
        is_on_hosts = ranks.device.type == "cpu" or config.asks_for_offload
        result = _KERNELS[type(optimizer)](
            optimizer.param_groups,
            max_grad_norm=max_norm,
            process_group=ranks.group if is_on_hosts else ranks.device_group,
            loss_scale=scale,
            wire="float8" if config.asks_for_float8 and is_on_hosts else None,
            offload=config.asks_for_offload,
            sync_model=False,  # As in DeepSpeed, buffers are each rank's own.
        )
        result.defaults = optimizer.defaults
        mark_as_stepped(result)
    _set_loss_scale(result, scale, config)
    return result


def _set_loss_scale(optimizer: Optimizer, scale: float | str, config: Config) -> None:
    guard = optimizer._guard
    guard.scale_is_dynamic = scale == "dynamic"
    if not guard.scale_is_dynamic:
        guard.loss_scale = scale
        return
    guard.loss_scale = 2.0 ** config["fp16.initial_scale_power"]
    guard.least_scale = config["fp16.min_loss_scale"]
    guard.hysteresis = config["fp16.hysteresis"]
    guard.hysteresis_is_consecutive = config["fp16.consecutive_hysteresis"]
    # The steps that it takes to find the scale are no sign of a fault.
    optimizer.max_skipped_steps += round(math.log2(guard.loss_scale)) + guard.hysteresis


def time_growth(optimizer: Optimizer, config: Config) -> None:
    """Tells the guard whether the coming step, if it is good, is to double a dynamic scale.

    DeepSpeed does so one step after each whole window of good steps, and the guard at its end.
    """
    guard = optimizer._guard
    good = guard.good_in_a_row
    is_due = good > 0 and good % config["fp16.loss_scale_window"] == 0
    guard.growth_interval = 1 if is_due else good + 2
