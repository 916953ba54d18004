"""The ways to make a Communicator. Its calls are compiled, with no Python in between."""

import atexit
import multiprocessing.util
import os
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shoal import launch
from shoal._stats import Stats, stats_from
from shoal.arrays._native import Error, Group, native

# Our threads must have stopped before the interpreter frees the arrays that they work on.
atexit.register(native.close_all)


class Communicator(Group):
    """One rank's end of a group, for collectives on any DLPack array in the host's memory.

    Make one with `from_env` or another `from_*` method, each of which is a collective. Their
    `timeout` is how long a rank waits for a live peer, both then and in each call, and `name` is
    the group's in errors.
    """

    def __init__(self, joined: object = None, *_misplaced: object) -> None:
        if not isinstance(joined, native.Joined):
            raise TypeError("shoal: use Communicator.from_env(), or another from_* method")
        super().__init__(joined)
        # multiprocessing's children skip atexit, and would look to their peers as if killed.
        multiprocessing.util.Finalize(None, native.close_all, exitpriority=-100)

    @classmethod
    def from_env(cls, *, name: str = "default", timeout: launch.Timeout = None) -> "Communicator":
        """Of the processes that the launcher started, or of this one if there is no launcher."""
        job, limit = launch.find(), launch.duration(timeout)
        with launch.meet(job, limit) as store:
            return cls(native.join_store(store, job.rank, job.size, name, limit))

    @classmethod
    def from_folder(
        cls,
        folder: str | os.PathLike[str],
        rank: int,
        size: int,
        *,
        name: str = "default",
        timeout: launch.Timeout = None,
    ) -> "Communicator":
        """Of processes or threads that find each other in a folder, made if it is missing."""
        return cls(
            native.join_folder(os.fsencode(folder), rank, size, name, launch.duration(timeout))
        )

    @classmethod
    def from_all_gather(
        cls,
        all_gather: Callable[[bytes], Iterable[bytes]],
        rank: int,
        size: int,
        *,
        name: str = "default",
        timeout: launch.Timeout = None,
    ) -> "Communicator":
        """Of ranks that can already talk: `all_gather` gives every rank's bytes, in rank order."""
        return cls(native.join_all_gather(all_gather, rank, size, name, launch.duration(timeout)))

    @classmethod
    def from_mpi(
        cls, comm: Any, *, name: str = "default", timeout: launch.Timeout = None
    ) -> "Communicator":
        """Of the ranks of an mpi4py communicator, with the same numbers."""
        seconds = launch.duration(timeout).total_seconds()

        def all_gather(mine: bytes) -> Any:
            # MPI's blocking calls see neither a timeout nor Ctrl-C.
            everyone, deadline = comm.Ibarrier(), time.monotonic() + seconds
            while not everyone.Test():
                if time.monotonic() > deadline:
                    raise Error(f"shoal: not every rank called from_mpi in {seconds:g} s")
                time.sleep(0.0002)
            return comm.allgather(mine)

        return cls.from_all_gather(all_gather, comm.rank, comm.size, name=name, timeout=timeout)

    def split(self, color: int | None, key: int = 0, *, name: str = "") -> "Communicator | None":
        """Forms a group from the ranks of each color, ordered by key and then by rank.

        It is a collective. Ranks whose color is None or negative get None.
        """
        joined = native.split(self, -1 if color is None else color, key, name)
        return None if joined is None else type(self)(joined)

    def stats(self) -> Stats:
        """This rank's bytes, time and waiting, by peer."""
        return stats_from(native.stats(self, False))

    def group_stats(self) -> Stats:
        """The sum of all ranks' stats(), in which any rank may be the straggler. A collective."""
        return stats_from(native.stats(self, True))

    @staticmethod
    def empty(shape: int | Sequence[int], dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """Like `numpy.empty`, but collectives on the array or its slices need no staging copy.

        The call is local: ranks need not allocate alike, and the array serves every group.
        """
        # This checks the arguments, and words its complaints, as NumPy does. It takes no memory.
        like = np.broadcast_to(np.empty((), dtype), shape)
        memory = native.SharedBuffer(like.nbytes)
        return np.frombuffer(memory, like.dtype).reshape(like.shape)

    def __enter__(self) -> "Communicator":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<shoal.Communicator, rank {self.rank} of {self.size}>"
