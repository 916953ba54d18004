"""Takes back a scheduler's step, if it was cut short or its update was skipped on a device."""

import inspect
from typing import Any

import torch

from shoal._compat.tensors import tree_map_only

# What torch's schedulers write.
_SCHEDULED = ("lr", "momentum", "betas")


def has_state(scheduler: Any) -> bool:
    return hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")


def can_rewind(scheduler: Any) -> bool:
    """One that follows a metric may be stepped at any time."""
    return has_state(scheduler) and "metrics" not in inspect.signature(scheduler.step).parameters


class Snapshot:
    def __init__(self, scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
        self._scheduler, self._groups = scheduler, list(optimizer.param_groups)
        settings = [{key: it[key] for key in _SCHEDULED if key in it} for it in self._groups]
        self._saved = tree_map_only(torch.Tensor, torch.clone, (scheduler.state_dict(), settings))

    def rewind(self) -> None:
        state, settings = tree_map_only(torch.Tensor, torch.clone, self._saved)
        self._scheduler.load_state_dict(state)
        for group, saved in zip(self._groups, settings, strict=True):
            group.update(saved)
