"""The types that a model's tensors and inputs have under a config."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shoal._compat.modules import kept_in_float32
from shoal._compat.tensors import tree_map_only
from shoal.checkpoint._model import some
from shoal.engine._config import Config
from shoal.engine._keys import KEPT_IN_FLOAT32
from shoal.engine._ranks import Ranks

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NO_CHANGE = contextlib.nullcontext()


def cast(model: nn.Module, config: Config, ranks: Ranks, keep_values: bool) -> set[torch.Tensor]:
    """Returns the parameters that are kept in float32. Other buffers keep their types."""
    if config.dtype == torch.float32:
        return set()
    patterns = [re.compile(pattern) for pattern in _patterns(model, config)]

    def matching(named: Iterator[tuple[str, torch.Tensor]]) -> dict[torch.Tensor, str]:
        return {
            tensor: name
            for name, tensor in named
            if tensor.is_floating_point() and any(it.search(name) for it in patterns)
        }

    if config[KEPT_IN_FLOAT32] != "auto":
        tensors = model.named_parameters, model.named_buffers
        names = [name for named in tensors for name, _ in named(remove_duplicate=False)]
        for written, pattern in zip(config[KEPT_IN_FLOAT32], patterns, strict=True):
            if not any(map(pattern.search, names)):
                ranks.notice(f'"{written}" in "{KEPT_IN_FLOAT32}" matches no parameter or buffer')
    kept = matching(model.named_parameters(remove_duplicate=False))
    if kept and (config["zero_optimization.stage"] < 3 or config.asks_to_offload_parameters):
        cause = (
            f'"{KEPT_IN_FLOAT32}" names the parameters {some(list(kept.values()))}, and only '
            "stage 3 without offload_param keeps parameters in float32"
        )
        if config[KEPT_IN_FLOAT32] != "auto":
            raise config.error(f"{cause}. Use that stage, or name only buffers.")
        ranks.notice(f"{cause}, so they become {config.dtype}")
        kept = {}
    for buffer in matching(model.named_buffers(remove_duplicate=False)):
        buffer.data = buffer.data.float()
    for parameter in model.parameters():
        if parameter.dtype in _CASTABLE:
            old, dtype = parameter.data, torch.float32 if parameter in kept else config.dtype
            parameter.grad = None
            parameter.data = old.to(dtype) if keep_values else torch.empty_like(old, dtype=dtype)
    if config["fp16.enabled"] and config["fp16.auto_cast"]:
        model.register_forward_pre_hook(_cast_inputs)
    return set(kept)


def _patterns(model: nn.Module, config: Config) -> list[str]:
    """Regular expressions, any of which may match anywhere in a tensor's name."""
    if config[KEPT_IN_FLOAT32] != "auto":
        return [name.replace("*", ".*") for name in config[KEPT_IN_FLOAT32]]
    return [
        (rf"^{re.escape(path)}\..*" if path else "") + name.replace("*", ".*")
        for path, module in model.named_modules()
        for name in kept_in_float32(module, config.dtype)
    ]


def _cast_inputs(_: nn.Module, inputs: tuple[Any, ...]) -> Any:
    """As in DeepSpeed, keyword arguments keep their types."""
    return tree_map_only(torch.Tensor, lambda x: x.half() if x.is_floating_point() else x, inputs)


def autocast(config: Config, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """What forward runs under. The config overrules the script's own autocast for CUDA."""
    if config["torch_autocast.enabled"]:
        return torch.autocast(device.type, config["torch_autocast.dtype"])
    if torch.is_autocast_enabled("cuda") and config.is_deepspeeds:
        return torch.autocast(device.type, enabled=False)
    return _NO_CHANGE
