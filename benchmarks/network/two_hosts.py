"""Two hosts with one rank each."""

from benchmarks.network.cluster import GIGABIT, two_hosts
from benchmarks.plan import MAIN_SUITE, Plan
from benchmarks.report import Targets, only, print_timings, speedups
from benchmarks.training.models import gpt2
from benchmarks.training.step import run_kept

_SMALL_UP_TO = 64 * 2**10
_LARGE_FROM = 2**20

_MPI_INTRODUCTION = """## Two hosts, C++, against Open MPI

One rank a host, over TCP on an unlimited link; microseconds. The contenders alternate in the same
processes. MPI's broadcast root does not wait for the other rank, as Shoal's does, so its time with
a barrier is shown too. The speed-ups are over the time without one.
"""

_TORCH_INTRODUCTION = """## Two hosts, through torch.distributed, against Gloo

One rank a host, over TCP on an unlimited link; microseconds. The contenders alternate in the same
processes.
"""

_STEP_INTRODUCTION = """## A training step on two hosts

GPT-2 124M in float32, one rank a host, 128 tokens a rank, against DDP on Gloo; median seconds.
"""


def run_against_mpi(plan: Plan, targets: Targets) -> None:
    with two_hosts(1) as cluster:
        timings = cluster.against_open_mpi(plan.cells(MAIN_SUITE, cluster.ranks), plan.seconds)
    ratios = speedups(timings, "mpi", "shoal")
    columns = {"mpi": "Open MPI", "mpi+barrier": "with a barrier", "shoal": "Shoal"}
    print(_MPI_INTRODUCTION)
    print_timings(MAIN_SUITE, timings, columns, {"over Open MPI": ratios})
    targets.mean_at_least(1, "two hosts, C++ over Open MPI", ratios)


def run_through_torch(plan: Plan, targets: Targets) -> None:
    with two_hosts(1) as cluster:
        timings = cluster.against_gloo(plan.cells(MAIN_SUITE, cluster.ranks), plan.seconds)
    ratios = speedups(timings, "gloo", "shoal")
    print(_TORCH_INTRODUCTION)
    print_timings(MAIN_SUITE, timings, {"gloo": "Gloo", "shoal": "Shoal"}, {"over Gloo": ratios})

    small = only(ratios, lambda cell: cell.size <= _SMALL_UP_TO)
    large = only(ratios, lambda cell: cell.size >= _LARGE_FROM)
    targets.mean_at_least(10, "two hosts, torch over Gloo, up to 64 KiB", small)
    targets.mean_at_least(2, "two hosts, torch over Gloo, from 1 MiB", large)
    targets.each_at_least(1, "two hosts, torch over Gloo, from 1 MiB", large)


def run_step(plan: Plan, targets: Targets) -> None:
    options = plan.training
    peers = [peer for peer in options.peers if peer == "ddp"]
    print(_STEP_INTRODUCTION)
    for title, rate in {"Unlimited link": None, "1 Gbit/s": GIGABIT}.items():
        with two_hosts(1, rate) as cluster:
            print(f"### {title}\n", flush=True)
            run_kept(gpt2(1, 128, options.shrink), peers, options.rounds, cluster.place)
