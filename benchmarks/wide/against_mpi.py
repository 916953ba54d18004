"""The C++ library against MPI, and shoal.Communicator against mpi4py."""

import sys
from collections.abc import Sequence

from benchmarks.collectives import against_mpi
from benchmarks.mpi_libraries import LIBRARIES
from benchmarks.plan import Plan, collect
from benchmarks.report import Targets
from benchmarks.wide.cells import plain_cases
from benchmarks.wide.timings import Timings
from shoal.launch._spawn import usable_cores

_DTYPES = ("float64", "int8", "uint8", "int16", "int32", "int64")
_METHOD = """\
Against the faster of Open MPI and MPICH in each cell, on ordinary memory. A rank that only sends
returns at once in MPI, and in Shoal when the others have agreed to the call. Under "waiting" MPI's
does so too, by a barrier or `MPI_Ssend`. Where ranks outnumber cores, only Open MPI runs."""


def run_cpp(plan: Plan, targets: Targets) -> None:
    _run(Timings("C++ over MPI", _METHOD), plan, targets)


def run_arrays(plan: Plan, targets: Targets) -> None:
    program = [sys.executable, "-m", "benchmarks.arrays.each_rank"]
    _run(Timings("NumPy arrays over mpi4py", _METHOD), plan, targets, program)


def _run(timings: Timings, plan: Plan, targets: Targets, program: Sequence[str] = ()) -> None:
    for ranks in plan.wide_ranks:
        cases = plain_cases(plan, ranks, _DTYPES)
        cells, bound = [case.cell for case in cases], ranks <= usable_cores()
        # MPICH never yields, so with more ranks than cores each call takes it milliseconds.
        libraries = LIBRARIES if bound else ["openmpi"]
        runs = {
            name: collect(against_mpi.measure(LIBRARIES[name], cells, plan.seconds, bound, program))
            for name in libraries
        }
        for name, size, cell in cases:
            for peer, head in {"mpi": size, "mpi+waiting": f"{size}, waiting"}.items():
                times = against_mpi.against_faster(runs, cell, peer)
                if peer == "mpi" or ("faster" in times and size == cases[0].size):
                    timings.add(name, head, times["shoal"] / 1e6, times["faster"] / 1e6)
    timings.print(targets)
