"""Schedulers, and anything else with a state_dict of plain data."""

from collections.abc import Sequence
from typing import Any, Protocol

from shoal.checkpoint._errors import Fault
from shoal.checkpoint._index import SchedulerEntry
from shoal.checkpoint._reader import Reader
from shoal.checkpoint._values import decode, encode
from shoal.checkpoint._writer import Writer


class Scheduler(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> object: ...


Schedulers = Scheduler | Sequence[Scheduler] | None


def _as_list(scheduler: Schedulers) -> list[Scheduler]:
    if scheduler is None:
        return []
    schedulers = list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
    for item in schedulers:
        if not hasattr(item, "state_dict"):
            raise Fault(
                f"the scheduler is of type {type(item).__name__}, which has no state_dict(); pass "
                "other data as state="
            )
    return schedulers


def save(scheduler: Schedulers, writer: Writer) -> list[SchedulerEntry]:
    entries = []
    for item in _as_list(scheduler):
        kind = type(item).__name__
        state = encode(item.state_dict(), f"{kind}.state_dict()", writer)
        entries.append(SchedulerEntry(kind=kind, state=state))
    return entries


def match(scheduler: Schedulers, reader: Reader) -> list[tuple[Scheduler, dict[str, Any]]]:
    """Each scheduler with its saved state."""
    schedulers, entries = _as_list(scheduler), reader.index["schedulers"]
    if not schedulers:
        return []
    ours, theirs = [type(s).__name__ for s in schedulers], [entry["kind"] for entry in entries]
    if ours != theirs:
        raise Fault(
            f"it was saved with {', '.join(theirs) or 'no scheduler'}, not {', '.join(ours)}; "
            "pass the same schedulers, or none to leave them as they are"
        )
    return [(s, decode(e["state"], reader)) for s, e in zip(schedulers, entries, strict=True)]
