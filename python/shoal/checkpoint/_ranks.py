"""The ranks of a save or a load, which all raise the same CheckpointError."""

from typing import NoReturn

from shoal._together import AllRanks
from shoal.checkpoint._errors import CheckpointError, Fault

_MOST_CAUSES = 4


class CheckpointRanks(AllRanks):
    def _describe(self, error: Exception) -> str:
        return str(error) if isinstance(error, Fault) else super()._describe(error)

    def _fail(self, causes: list[str | None], own: Exception | None) -> NoReturn:
        lines = [f"  rank {rank}: {text}" for rank, text in enumerate(causes) if text is not None]
        if len(lines) > _MOST_CAUSES:
            lines[_MOST_CAUSES:] = [f"  and {len(lines) - _MOST_CAUSES} more"]
        details = f": {causes[0]}" if len(set(causes)) == 1 else "\n".join(["", *lines])
        raise CheckpointError(f"shoal: cannot {self._task}{details}") from own
