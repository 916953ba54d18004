"""Starts ranks on this machine, for the benchmarks and the demo."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shoal._command import CommandError
from shoal._memory_file import create_memory_file

T = TypeVar("T")

# Each rank calls it with its number, before it joins the group.
Place = Callable[[int], None]

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, order=True)
class _Failure:
    time: float
    message: str


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


@contextlib.contextmanager
def spawn(
    work: Callable[[], Iterable[T]], ranks: int, backend: str, place: Place | None = None
) -> Iterator[Iterator[T]]:
    """Runs `work` in `ranks` processes that form the default group, and gives rank 0's items.

    The first rank to fail raises CommandError here, and no rank outlives the `with` block or this
    process. Ranks are forked, which saves importing torch in each, so the caller must not have
    computed with torch: its thread pool would not survive.
    """
    context = multiprocessing.get_context("fork")
    processes: dict[Connection, BaseProcess] = {}
    # A file with no name cannot collide with another job's, and cannot be left behind.
    store = create_memory_file("shoal-store")
    try:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(
                target=_run_rank,
                args=(work, rank, ranks, backend, place, store, os.getpid(), writer),
                name=f"rank {rank}",
            )
            # The rank inherits the mask for good: Ctrl-C is this process's to handle.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                process.start()
                processes[reader] = process
            finally:
                writer.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield _receive(processes)
    finally:
        for running in processes.values():
            running.kill()
        for pipe, running in processes.items():
            running.join()
            pipe.close()
        os.close(store)


def _run_rank(
    work: Callable[[], Iterable[object]],
    rank: int,
    ranks: int,
    backend: str,
    place: Place | None,
    store: int,
    parent: int,
    pipe: Connection,
) -> None:
    # torch.multiprocessing asks for SIGINT, which a rank that waits inside Gloo never sees.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        if place:
            place(rank)
        torch.set_num_threads(max(1, usable_cores() // ranks))
        dist.init_process_group(
            backend,
            store=dist.FileStore(f"/proc/self/fd/{store}", ranks),
            rank=rank,
            world_size=ranks,
        )
        for item in work():
            if rank == 0:
                pipe.send(item)
        dist.barrier()
        dist.destroy_process_group()
    except Exception:
        message = f"rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        pipe.send(_Failure(time.monotonic(), message))


def _receive(processes: dict[Connection, BaseProcess]) -> Iterator[Any]:
    running = dict(processes)
    failures: list[_Failure] = []
    # After a failure, read what has already been sent: an earlier one may be among it.
    while running and (ready := wait(list(running), timeout=0 if failures else None)):
        for pipe in [pipe for pipe in running if pipe in ready]:
            try:
                item = pipe.recv()
            except EOFError:
                process = running.pop(pipe)
                process.join()
                if process.exitcode:
                    # A silent death comes first: it is what the other ranks complain of.
                    failures.append(_Failure(0, f"{process.name} {_ending(process.exitcode)}"))
                continue
            if isinstance(item, _Failure):
                failures.append(item)
            elif not failures:
                yield item
    if failures:
        raise CommandError(min(failures).message)


def _ending(exit_code: int) -> str:
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with status {exit_code}"
