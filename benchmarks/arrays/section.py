"""The tables and targets."""

import sys
from dataclasses import replace

from benchmarks import against_mpi
from benchmarks.mpi_libraries import LIBRARIES, Mpi, prefix_of
from benchmarks.plan import MAIN_SUITE, Plan, Timings, collect
from benchmarks.report import Targets, only, print_table, print_timings, speedups
from shoal.bench.cells import Cell
from shoal.bench.sizes import format_size

_RANKS = 2
_REDUCTIONS = ("all_reduce", "reduce_scatter")
_SMALL_UP_TO = 4 * 2**10
_MOST_OVERHEAD = 1.5

_INTRODUCTION = """## shoal.Communicator, against mpi4py

Two ranks, bound one to a core, on NumPy arrays; microseconds. mpi4py alternates with Shoal in the
same processes, once on each MPI library. Shoal's times and the speed-ups are from the run of the
library that was faster in that cell. "Shared" is Shoal on `comm.empty` arrays. mpi4py's
reduce_scatter is the faster of `Reduce_scatter` and `Reduce_scatter_block`.
"""

_OVERHEAD_INTRODUCTION = """### Small calls, against C++

Microseconds, from separate processes. Python's times include reading its clock, and its ranks
start less exactly together. torch's tensors take the C entry of DLPack, as Paddle's do.
"""

_COLUMNS = {"openmpi": "on Open MPI", "mpich": "on MPICH", "shoal": "Shoal", "shoal+shared": "shared"}


def run(plan: Plan, targets: Targets) -> None:
    everything = plan.cells(MAIN_SUITE, _RANKS)
    reductions = [cell for cell in everything if cell.collective in _REDUCTIONS]
    small = [cell for cell in everything if cell.size <= _SMALL_UP_TO]
    cells = list(dict.fromkeys(small + reductions))
    runs = {name: _in_python(mpi, cells, plan.seconds) for name, mpi in LIBRARIES.items()}
    timings = {cell: against_mpi.against_faster(runs, cell, "mpi") for cell in cells}
    print(_INTRODUCTION)
    if reductions:
        _compare_with_mpi4py({cell: timings[cell] for cell in reductions}, targets)
    if small:
        in_cpp = collect(against_mpi.measure(LIBRARIES["mpich"], small, plan.seconds, bound=True))
        _compare_with_cpp(timings, in_cpp, targets)


def _in_python(mpi: Mpi, cells: list[Cell], seconds: float) -> Timings:
    library = {"MPI4PY_LIBMPI": str(prefix_of(mpi.name) / "lib")}
    mpi = replace(mpi, environment=mpi.environment | library)
    program = [sys.executable, "-m", "benchmarks.arrays.each_rank"]
    return collect(against_mpi.measure(mpi, cells, seconds, bound=True, program=program))


def _compare_with_mpi4py(timings: Timings, targets: Targets) -> None:
    ordinary = speedups(timings, "faster", "shoal")
    shared = speedups(timings, "faster", "shoal+shared")
    ratios = {"over mpi4py": ordinary, "shared over mpi4py": shared}
    print_timings(MAIN_SUITE, timings, _COLUMNS, ratios)
    for name in _REDUCTIONS:
        ours = {cell for cell in ordinary if cell.collective == name}.__contains__
        targets.mean_at_least(1.5, f"Communicator {name} over mpi4py", only(ordinary, ours))


def _compare_with_cpp(in_python: Timings, in_cpp: Timings, targets: Targets) -> None:
    rows, worst = [], {"NumPy": 0.0, "torch": 0.0}
    for cell, times in in_cpp.items():
        ours = [in_python[cell]["shoal"], in_python[cell]["shoal+torch"]]
        extra = [time - times["shoal"] for time in ours]
        worst = {kind: max(worst[kind], more) for kind, more in zip(worst, extra, strict=True)}
        figures = [f"{figure:.2f}" for figure in (times["shoal"], *ours, *extra)]
        rows.append([cell.collective, format_size(cell.size), *figures])
    print(_OVERHEAD_INTRODUCTION)
    print_table(["collective", "size", "C++", *worst, *(f"{kind} - C++" for kind in worst)], rows)
    for kind, more in worst.items():
        what, target = f"a small call on {kind} arrays, over C++", f"at most {_MOST_OVERHEAD} µs more"
        targets.add(what, target, f"{more:.2f} µs at worst", more <= _MOST_OVERHEAD)
