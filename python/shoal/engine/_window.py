"""Where an engine stands between one update and the next."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from shoal.engine._optimizers import Optimizer
from shoal.engine._rewind import Snapshot


@dataclass
class Update:
    """An update that is under way, with all that it takes to finish counting it."""

    steps_before: tuple[int, int]
    counts: tuple[int, int, int]  # Afterwards: updates, samples and micro-batches.
    schedule: Snapshot | None  # From before.
    lr_kwargs: dict[str, Any]
    has_stepped_schedule: bool = False
    was_interrupted: bool = False


def steps_taken(optimizer: Optimizer) -> tuple[int, int]:
    """Every step changes one of these."""
    guard = optimizer._guard
    return guard.skipped, guard.good_in_a_row


class Window:
    """Where accumulation stands. It is kept off the engine, whose attributes are slow to set."""

    is_boundary: bool | None = None
    is_in_no_sync = False
    has_backward = False
    has_direct_backward = False
    has_updated = False
    snapshot: Snapshot | None = None
    update: Update | None = None

    # Whether any engine's backward is running. A GAN's reaches another engine's parameters.
    is_in_backward: ClassVar[bool] = False

    def note_gradient(self, _: torch.Tensor) -> None:
        self.has_direct_backward |= not self.is_in_backward
