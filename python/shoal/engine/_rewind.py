"""Takes back a scheduler's step, when a device turns out to have skipped the update before it."""

import inspect
from typing import Any

import torch

from shoal._compat.tensors import tree_map_only

# What torch's schedulers write.
_SCHEDULED = ("lr", "momentum", "betas")


def can_rewind(scheduler: Any) -> bool:
    """One that follows a metric may be stepped at any time."""
    has_state = hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")
    return has_state and "metrics" not in inspect.signature(scheduler.step).parameters


class Snapshot:
    def __init__(self, scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
        self._scheduler, self._groups = scheduler, list(optimizer.param_groups)
        settings = [{key: it[key] for key in _SCHEDULED if key in it} for it in self._groups]
        self._saved = tree_map_only(torch.Tensor, torch.clone, (scheduler.state_dict(), settings))

    def rewind(self) -> None:
        state, settings = self._saved
        self._scheduler.load_state_dict(state)
        for group, saved in zip(self._groups, settings, strict=True):
            group.update(saved)
