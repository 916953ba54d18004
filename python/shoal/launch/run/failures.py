"""Which of a node's ranks failed first, from what they and their supervisors log."""

import json
import os
import signal
import time
from dataclasses import dataclass

from shoal._memory_file import create_memory_file

# A rank that dies without raising is noticed late, and its peers' complaints can overtake it.
_HEAD_START_SECONDS = 0.25


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    code: int  # Negative for a signal.
    text: str | None = None  # What Python would have printed, unless the rank died silently.

    @property
    def status(self) -> int:
        """As a shell gives it."""
        return 128 - self.code if self.code < 0 else self.code

    def ending(self) -> str:
        if self.code < 0:
            return f"signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exit status {self.code}"


class FailureLog:
    """A file with no name, to which each failure is appended as one line of JSON."""

    def __init__(self) -> None:
        self._descriptor = create_memory_file("shoal-failures")
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def clear(self) -> None:
        os.ftruncate(self._descriptor, 0)

    def failures(self) -> list[Failure]:
        """One for each rank that has failed, the first to fail first."""
        with open(self.path) as file:
            logged = [Failure(**json.loads(line)) for line in file if line.endswith("\n")]
        earliest = {one.rank: one for one in reversed(logged)}.values()
        return sorted(earliest, key=lambda one: one.time - _HEAD_START_SECONDS * (one.text is None))


def is_settled(failures: list[Failure]) -> bool:
    """Whether no other failure can turn out to be the first."""
    return bool(failures) and time.monotonic() - failures[0].time > 4 * _HEAD_START_SECONDS


def describe_first(failure: Failure, where: str) -> str:
    head = f"shoal: rank {failure.rank} failed first{where}, with {failure.ending()}"
    return f"{head}:\n{failure.text.rstrip()}\n" if failure.text else f"{head}\n"


def describe_later(failures: list[Failure]) -> str:
    """Each gets its exception without the traceback, and ranks that say the same share a line."""
    ranks: dict[str, list[str]] = {}
    for failure in sorted(failures, key=lambda one: one.rank):
        lines = (failure.text or "").splitlines()
        frames = [at for at, line in enumerate(lines) if line.startswith('  File "')]
        after = lines[frames[-1] :] if frames else lines
        gist = next((line for line in after if line[:1].strip()), failure.ending())
        ranks.setdefault(gist, []).append(str(failure.rank))
    return "".join(
        f"shoal: then rank{'s' * (len(some) > 1)} {', '.join(some)}: {gist}\n"
        for gist, some in ranks.items()
    )
