"""Finds the process's modules and tensors. An optimizer is given only their parameters."""

import gc
from collections.abc import Callable
from typing import Any

from torch import nn

from shoal._compat.modules import is_constructed


def living(is_wanted: Callable[[type], bool], *, frozen_too: bool = False) -> list[Any]:
    """Every object of the types that are wanted. `gc.freeze` hides objects unless asked."""
    thaws = frozen_too and gc.get_freeze_count() > 0
    if thaws:
        gc.unfreeze()
    objects = gc.get_objects()
    if thaws:
        gc.freeze()
    types = set(filter(is_wanted, set(map(type, objects))))
    return [item for item in objects if type(item) in types]


def living_modules(*, frozen_too: bool = False) -> list[nn.Module]:
    modules = living(lambda kind: issubclass(kind, nn.Module), frozen_too=frozen_too)
    return list(filter(is_constructed, modules))
