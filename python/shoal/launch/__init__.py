"""Finds the launcher that started this process, and the job's other ranks. Imports no torch.

    launch = shoal.launch.find()
    launch.launcher  # "torchrun", "Open MPI", "MPICH", "Intel MPI", "srun", "PyTorchJob",
                     # "TrainJob", "RANK and WORLD_SIZE" or "none"
    launch.rank, launch.size, launch.local_rank, launch.local_size

    with shoal.launch.meet(launch, timeout) as store:  # Collective.
        ...  # Form a group on it.

The store is a `shoal._core.Store`, which a binding takes as `shoal::Store&`. It is needed only
while a group forms, and ranks may meet any number of times. Both calls are `shoal::Launch` of
<shoal/launch.h>, which C++ uses directly:

    const auto launch = shoal::Launch::find();
    shoal::Communicator comm(*launch.meet(timeout, check_interrupt), launch.rank, launch.size);
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Protocol

from shoal._library import core

# A timedelta, seconds, or None for 30 minutes.
Timeout = timedelta | float | None


def duration(timeout: Timeout) -> timedelta:
    if timeout is None:
        return timedelta(minutes=30)
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds > 0:
        raise core.ArgumentError(f"shoal: the timeout is {timeout}, but must be positive")
    return timedelta(seconds=min(seconds, 1e9))


class Launch(Protocol):
    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int
    host: str
    port: int

    @property
    def has_agent_store(self) -> bool:
        """Whether torchrun keeps a store at `host` and `port`."""

    @property
    def is_on_one_host(self) -> bool: ...


class Store(Protocol):
    def set(self, key: str, value: str) -> None: ...

    def find(self, key: str) -> str | None:
        """Does not wait."""

    def host(self) -> str | None:
        """The address at which this rank reached the store, unless it keeps the store itself."""


# A MASTER_ADDR of our own must not send a later rendezvous to port 29500, which may be taken.
_found_before_export: dict[str, Launch] = {}


def find() -> Launch:
    """Reads the environment. Without a launcher, the job is this process."""
    return _found_before_export.get(os.environ.get("MASTER_ADDR", "")) or core.Launch.find()


def export_address(launch: Launch, address: str) -> None:
    """Sets MASTER_ADDR for other libraries, unless it is set. find() goes on giving `launch`."""
    if not os.environ.get("MASTER_ADDR"):
        _found_before_export[address] = launch
        os.environ["MASTER_ADDR"] = address


@contextlib.contextmanager
def meet(launch: Launch, timeout: Timeout = None) -> Iterator[Store]:
    """Waits out a host whose name or port is not up yet. Failures are RuntimeErrors."""
    store = core.meet(launch, duration(timeout))
    try:
        yield store
    finally:
        store.close()
