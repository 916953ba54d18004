"""Keeps the ranks of a save or load in step, in failure too."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from shoal.checkpoint._errors import CheckpointError, Fault

T = TypeVar("T")

_MOST_CAUSES = 4


class Team:
    """Its methods are collective. They pickle, but only what live ranks have made."""

    def __init__(self, group: dist.ProcessGroup | None, task: str) -> None:
        """`task` completes "cannot ..." in errors. With no group, this process is alone."""
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._group = group
        self._task = task

    def each(self, work: Callable[[], T]) -> T:
        """Returns this rank's result once all have one. If any rank fails, all raise."""
        try:
            result = work()
        except Exception as error:
            cause = str(error) if isinstance(error, Fault) else f"{type(error).__name__}: {error}"
            raise self._error(self.share(cause)) from error
        causes = self.share(None)
        if any(cause is not None for cause in causes):
            raise self._error(causes)
        return result

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result or its failure."""
        results: list[Any] = [self.each(lambda: work() if self.rank == 0 else None)]
        if self.size > 1:
            dist.broadcast_object_list(results, group=self._group, group_src=0)
        result: T = results[0]
        return result

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and none on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self._group, group_dst=0)
        return values

    def _error(self, causes: list[Any]) -> CheckpointError:
        if len(set(causes)) == 1:
            return CheckpointError(f"shoal: cannot {self._task}: {causes[0]}")
        lines = [f"  rank {rank}: {text}" for rank, text in enumerate(causes) if text is not None]
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"  and {len(lines) - _MOST_CAUSES} more"]
        return CheckpointError("\n".join([f"shoal: cannot {self._task}", *lines]))
