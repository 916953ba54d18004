"""The ranks of a save or a load, which all raise the same CheckpointError."""

import pickle
from typing import NoReturn

import torch.distributed as dist

from shoal._together import AllRanks, T
from shoal.checkpoint._errors import CheckpointError, Fault
from shoal.optim._stepping import SteppingOptimizer

_MOST_CAUSES = 4


class CheckpointRanks(AllRanks):
    def __init__(
        self, group: dist.ProcessGroup | None, task: str, optimizer: SteppingOptimizer | None = None
    ) -> None:
        """An `optimizer` of the same ranks lends a group of its own, which is free and has not
        failed wherever a signal has found each rank.
        """
        super().__init__(group, task)
        is_lent = optimizer is not None and optimizer._native.has_checkpoint_group
        self._lender = optimizer if is_lent else None

    def share(self, value: T) -> list[T]:
        if self._lender is None:
            return super().share(value)
        pickles = self._lender._native.all_gather_for_checkpoint(pickle.dumps(value))
        return list(map(pickle.loads, pickles))

    def _describe(self, error: Exception) -> str:
        return str(error) if isinstance(error, Fault) else super()._describe(error)

    def _fail(self, causes: list[str | None], own: Exception | None) -> NoReturn:
        lines = [f"  rank {rank}: {text}" for rank, text in enumerate(causes) if text is not None]
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"  and {len(lines) - _MOST_CAUSES} more"]
        details = f": {causes[0]}" if len(set(causes)) == 1 else "\n".join(["", *lines])
        raise CheckpointError(f"shoal: cannot {self._task}{details}") from own
