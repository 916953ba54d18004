"""Work that all ranks do, and that fails on all of them if it fails on one."""

import secrets
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

T = TypeVar("T")


def all_gather(value: T, group: dist.ProcessGroup | None) -> list[T]:
    """Every rank's value, by pickle. With no group, this process is alone."""
    values = [value] * (1 if group is None else group.size())
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def new_name(group: dist.ProcessGroup) -> str:
    """Collective. For keys in the store, where torchrun keeps those of earlier attempts."""
    return all_gather(secrets.token_hex(6), group)[0]


class AllRanks:
    """Its methods are collective. They pickle, but only what live ranks have made."""

    def __init__(self, group: dist.ProcessGroup | None, task: str) -> None:
        """`task` is for errors, such as "load the model". With no group, this process is alone."""
        self.group, self._task = group, task
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def each(self, work: Callable[[], T]) -> T:
        """Returns this rank's result once all have one. If any rank fails, all raise.

        `work` must make no collective call, since a rank that has failed would miss it.
        """
        try:
            result = work()
        except Exception as error:
            self._fail(self.share(self._describe(error)), error)
        causes: list[str | None] = self.share(None)
        if any(cause is not None for cause in causes):
            self._fail(causes, None)
        return result

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result or its failure."""
        result: Any = self.each(lambda: work() if self.rank == 0 else None)
        return self.share(result)[0]  # type: ignore[no-any-return]

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        return all_gather(value, self.group)

    def _describe(self, error: Exception) -> str:
        return f"{type(error).__name__}: {error}"

    def _fail(self, causes: list[str | None], own: Exception | None) -> NoReturn:
        """`causes` has None for each rank that succeeded."""
        rank = next(rank for rank, cause in enumerate(causes) if cause is not None)
        if own is not None:
            raise own
        raise RuntimeError(f"shoal: rank {rank} could not {self._task}: {causes[rank]}")
