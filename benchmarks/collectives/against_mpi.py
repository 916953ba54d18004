"""The C++ library against Open MPI and MPICH."""

import json
import math
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence

from benchmarks.mpi_libraries import LIBRARIES, Mpi, prefix_of
from benchmarks.plan import BUILD, MAIN_SUITE, Plan, Timings, collect
from benchmarks.report import Speedups, Targets, only, print_timings, speedups
from shoal._command import CommandError
from shoal.bench.cells import Cell, Result
from shoal.launch._spawn import usable_cores

_RANKS = 2
_BARRIER_UP_TO = 4 * 2**10
_SHARED_FROM = 64 * 2**10

_INTRODUCTION = """## C++, against MPI

Two ranks, bound one to a core; microseconds. Each MPI library alternates with Shoal in the same
processes. Shoal's times and the speed-ups are from the run of the MPI that was faster in that cell.
"Shared" is Shoal on `SharedBuffer`s. MPI's reduce_scatter is the faster of `MPI_Reduce_scatter`
and `MPI_Reduce_scatter_block`. MPI's broadcast root does not wait for the other ranks, so up to
4 KiB the speed-ups are over its broadcast plus a barrier. MPI cannot reduce bfloat16.
"""

_COLUMNS = {"openmpi": "Open MPI", "mpich": "MPICH", "shoal": "Shoal", "shoal+shared": "shared"}


def run(plan: Plan, targets: Targets) -> None:
    if usable_cores() < _RANKS:
        raise CommandError(f"the comparison with MPI needs {_RANKS} cores")
    cells = plan.all_cells(_RANKS)
    runs = {
        name: collect(measure(mpi, cells, plan.seconds, bound=True))
        for name, mpi in LIBRARIES.items()
    }

    print(_INTRODUCTION)
    for suite in plan.suites:
        cells = plan.cells(suite, _RANKS)
        timings = {cell: against_faster(runs, cell, _peer_of(cell)) for cell in cells}
        ordinary, shared = _print(suite, timings)
        if suite == MAIN_SUITE:
            _add_reduction_targets(targets, ordinary, shared)
        targets.each_at_least(0.95, f"C++ over MPI, {suite}", ordinary)
        targets.each_at_least(0.95, f"C++ on shared buffers over MPI, {suite}", shared)

        if small := [cell for cell in cells if _peer_of(cell) != "mpi"]:
            bare = {cell: against_faster(runs, cell, "mpi") for cell in small}
            _print(f"{suite}, against MPI's broadcast with no barrier", bare)


def _peer_of(cell: Cell) -> str:
    small_broadcast = cell.collective == "broadcast" and cell.size <= _BARRIER_UP_TO
    return "mpi+waiting" if small_broadcast else "mpi"


def against_faster(runs: dict[str, Timings], cell: Cell, peer: str) -> dict[str, float]:
    """Each library's time, and the whole run of the faster one, whose time is also "faster"."""
    peers = {name: run[cell][peer] for name, run in runs.items() if peer in run[cell]}
    faster = min(runs, key=lambda name: peers.get(name, math.inf))
    return runs[faster][cell] | peers | ({"faster": peers[faster]} if peers else {})


def _print(title: str, timings: Timings) -> tuple[Speedups, Speedups]:
    ordinary = speedups(timings, "faster", "shoal")
    shared = speedups(timings, "faster", "shoal+shared")
    print_timings(title, timings, _COLUMNS, {"over MPI": ordinary, "shared over MPI": shared})
    return ordinary, shared


def _add_reduction_targets(targets: Targets, ordinary: Speedups, shared: Speedups) -> None:
    large = only(shared, lambda cell: cell.size >= _SHARED_FROM)
    for name in ("all_reduce", "reduce_scatter"):
        ours = {cell for cell in ordinary if cell.collective == name}.__contains__
        targets.mean_at_least(2, f"C++ {name} over MPI", only(ordinary, ours))
        what = f"C++ {name} on shared buffers over MPI, from 64 KiB"
        targets.mean_at_least(4, what, only(large, ours))
        targets.each_at_least(2, what, only(large, ours))


def measure(
    mpi: Mpi, cells: list[Cell], seconds: float, bound: bool, program: Sequence[str] = ()
) -> Iterator[Result]:
    """Runs mpi/main.cpp, or a `program` with the same arguments and output."""
    program = program or [str(BUILD / "python" / "benchmarks" / f"against_{mpi.name}")]
    if not (prefix_of(mpi.name).exists() and os.path.exists(program[0])):
        raise CommandError(f"the benchmarks for {mpi.name} are not built; run `make bench`")

    words = [word for cell in cells for word in (cell.collective, cell.dtype, str(cell.count))]
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as store:
        finished = subprocess.run(
            [*mpi.command(cells[0].ranks, bound), *program, store, str(seconds), *words],
            env=os.environ | mpi.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
    if finished.returncode != 0:
        raise CommandError(f"{program[-1]} exited with status {finished.returncode}")
    for line in finished.stdout.splitlines():
        # The libraries print their warnings here too.
        if line.startswith("{"):
            fields = json.loads(line)
            yield Result(cells[fields.pop("cell")], **fields)
