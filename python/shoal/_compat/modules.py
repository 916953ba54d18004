"""Torch's nn.Module."""

from collections.abc import Callable
from typing import Any

from torch import nn

from shoal._compat.subclassing import overridable

#: How the key of a module's get_extra_state() ends in a state_dict.
EXTRA_STATE_SUFFIX = nn.modules.module._EXTRA_STATE_KEY_SUFFIX


class ConvertibleModule(nn.Module):
    #: Is given the function that to(), to_empty() and the like apply to each tensor.
    _on_convert = overridable("_apply")


def is_constructed(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Both those that run before forward and those that run after it."""
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
