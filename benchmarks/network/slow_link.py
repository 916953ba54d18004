"""Two hosts with four ranks each, on a link that is the limit."""

from collections.abc import Callable

from benchmarks.network import stream
from benchmarks.network.cluster import GIGABIT, Cluster, two_hosts
from benchmarks.plan import Plan, Timings
from benchmarks.report import Speedups, Targets, only, print_timings, speedups
from shoal._command import CommandError
from shoal.bench.cells import Cell

_SIZE = 16 * 2**20

# How much of the vector must cross the link in each direction.
_CROSSING = {"all_reduce": 1, "reduce_scatter": 0.5, "all_gather": 0.5}
_LEAST_OVER_GLOO = {"all_reduce": 1.5, "reduce_scatter": 3}

_INTRODUCTION = """## Two hosts at 1 Gbit/s, {title}

Four ranks a host; microseconds. A plain TCP stream carried {rate:.1f} MB/s in both directions at
once. "Link" is the time at that rate for the bytes that must cross: in each direction, the whole
vector for all_reduce and half of it for the others.
"""


def run_against_mpi(plan: Plan, targets: Targets) -> None:
    _run(plan, targets, Cluster.against_open_mpi, "C++", "mpi", "Open MPI")


def run_through_torch(plan: Plan, targets: Targets) -> None:
    ratios = _run(plan, targets, Cluster.against_gloo, "torch", "gloo", "Gloo")
    for name, least in _LEAST_OVER_GLOO.items():
        its = {cell for cell in ratios if cell.collective == name}.__contains__
        targets.each_at_least(least, f"1 Gbit/s, torch {name} over Gloo", only(ratios, its))


def _run(
    plan: Plan,
    targets: Targets,
    measure: Callable[[Cluster, list[Cell], float], Timings],
    route: str,
    peer: str,
    peer_title: str,
) -> Speedups:
    """Returns the speed-ups over the peer, at the size that has targets."""
    names = [name for name in plan.collectives if name in _CROSSING]
    if not names:
        return {}
    with two_hosts(4, GIGABIT) as cluster:
        rate = stream.bytes_per_second(*cluster.hosts)
        cells = [
            Cell.of_size(name, "float32", cluster.ranks, size)
            for name in names
            for size in plan.sizes or [_SIZE]
        ]
        timings = measure(cluster, cells, plan.seconds)
    for cell, times in timings.items():
        limit = 1e6 * cell.size * _CROSSING[cell.collective] / rate
        fastest = min(times, key=times.__getitem__)
        if _counts(cell) and times[fastest] < 0.9 * limit:
            raise CommandError(f"{fastest} outran the link in {cell.collective}, so did not use it")
        times["link"] = limit

    over_peer, of_link = speedups(timings, peer, "shoal"), speedups(timings, "link", "shoal")
    columns = {peer: peer_title, "shoal": "Shoal", "link": "link"}
    print(_INTRODUCTION.format(title=f"{route} against {peer_title}", rate=rate / 1e6))
    ratios = {f"over {peer_title}": over_peer, "of the link's speed": of_link}
    print_timings("float32", timings, columns, ratios)
    targets.each_at_least(
        0.9, f"1 Gbit/s, {route} against the link's speed", only(of_link, _counts)
    )
    return only(over_peer, _counts)


def _counts(cell: Cell) -> bool:
    return cell.size == _SIZE
