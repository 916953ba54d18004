"""Torch's nn.Module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal._compat.subclassing import overridable

#: How the key of a module's get_extra_state() ends in a state_dict.
EXTRA_STATE_SUFFIX = nn.modules.module._EXTRA_STATE_KEY_SUFFIX


class ConvertibleModule(nn.Module):
    #: Is given the function that to(), to_empty() and the like apply to each tensor.
    _on_convert = overridable("_apply")


def is_constructed(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def ignored_by_ddp(module: nn.Module) -> set[str]:
    """The names of the parameters and buffers that each rank keeps for itself."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def buffer_names(module: nn.Module) -> list[str]:
    """Of the module itself, with those that are None for now."""
    return list(module._buffers)


def kept_in_float32(model: object, dtype: torch.dtype) -> list[str]:
    """The modules that a model names, in Transformers' way, as overflowing in `dtype`."""
    kept = list(getattr(model, "_keep_in_fp32_modules_strict", None) or [])
    if dtype == torch.float16:
        kept += getattr(model, "_keep_in_fp32_modules", None) or []
    return kept


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Both those that run before forward and those that run after it."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
