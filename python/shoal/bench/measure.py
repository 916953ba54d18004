"""Times contenders against each other. Everything here runs on every rank."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import cast

import torch
import torch.distributed as dist

import shoal
from shoal._compat.groups import default_group, timeout_of
from shoal.bench.cells import Cell, Result
from shoal.bench.lockstep import Lockstep
from shoal.bench.workload import Allocate, Call, Workload

# Contenders take turns, a block of calls each, so that all of them meet the same noise.
_ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    name: str
    # Gives None for a cell that the contender cannot run.
    prepare: Callable[[Workload], Call | None]
    allocate: Allocate = torch.empty


def new_group(backend: str) -> dist.ProcessGroup:
    """Another group of all the ranks."""
    return cast(
        dist.ProcessGroup, dist.new_group(backend=backend, timeout=timeout_of(default_group()))
    )


def backend_contender(backend: str, shared: bool = False) -> Contender:
    group = None if backend == dist.get_backend() else new_group(backend)
    return Contender(
        f"{backend}+shared" if shared else backend,
        lambda workload: workload.call_on(group),
        shoal.empty if shared else torch.empty,
    )


def measure(
    cell: Cell, contenders: Sequence[Contender], lockstep: Lockstep, seconds: float
) -> list[Result]:
    """Gives each contender about `seconds`, and checks the last result of each block of calls."""
    allocators = dict.fromkeys(contender.allocate for contender in contenders)
    workloads = {allocate: Workload(cell, allocate) for allocate in allocators}
    entries = {}
    for contender in contenders:
        workload = workloads[contender.allocate]
        if call := contender.prepare(workload):
            entries[contender.name] = workload, call

    times: dict[str, list[int]] = {name: [] for name in entries}
    wrong = set()
    for warming_up in [True] + [False] * _ROUNDS:
        for name, (workload, call) in entries.items():
            block = _time_block(workload, call, lockstep, seconds / _ROUNDS)
            if not warming_up:
                times[name] += block
            if lockstep.maximum(dist.get_rank(), not workload.output_is_correct()):
                wrong.add(name)
    return [
        Result(cell, name, statistics.median(samples) / 1000, len(samples), name not in wrong)
        for name, samples in times.items()
    ]


def _time_block(workload: Workload, call: Call, lockstep: Lockstep, seconds: float) -> list[int]:
    """The slowest rank's nanoseconds for each of one or more calls."""
    rank = dist.get_rank()
    deadline = perf_counter_ns() + seconds * 1e9
    times = []
    while True:
        workload.write_input()
        lockstep.start_together(rank)
        start = perf_counter_ns()
        call()
        end = perf_counter_ns()
        times.append(lockstep.maximum(rank, end - start))
        if lockstep.maximum(rank, end > deadline):
            return times
