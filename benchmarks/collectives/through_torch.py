"""The torch.distributed backend against Gloo and DeepSpeed."""

from collections.abc import Iterator

from benchmarks.deepspeed_peer import deepspeed_contender
from benchmarks.plan import MAIN_SUITE, Plan, Timings, collect
from benchmarks.report import Targets, print_timings, speedups
from shoal.bench.cells import Cell, Result
from shoal.bench.lockstep import Lockstep
from shoal.bench.measure import backend_contender, measure
from shoal.launch._spawn import Place, spawn, usable_cores

_INTRODUCTION = """## Through torch.distributed, against Gloo and DeepSpeed

Two ranks; microseconds. The contenders alternate in the same processes. "Shared" is Shoal on
`shoal.empty` tensors. DeepSpeed is `deepspeed.comm.inference_all_reduce`, shown only where it gives
the right sum with its fallback turned off; its bfloat16 kernel needs AVX-512.
"""

_COLUMNS = {"gloo": "Gloo", "deepspeed": "DeepSpeed", "shoal": "Shoal", "shoal+shared": "shared"}


def run_two_ranks(plan: Plan, targets: Targets) -> None:
    measured = measure_cells(plan.all_cells(2), plan.seconds, all_contenders=True)
    print(_INTRODUCTION)
    for suite in plan.suites:
        timings = {cell: measured[cell] for cell in plan.cells(suite, 2)}
        gloo = speedups(timings, "gloo", "shoal")
        deepspeed = speedups(timings, "deepspeed", "shoal")
        ratios = {
            "over Gloo": gloo,
            "shared over Gloo": speedups(timings, "gloo", "shoal+shared"),
            "over DeepSpeed": deepspeed,
            "shared over DeepSpeed": speedups(timings, "deepspeed", "shoal+shared"),
        }
        print_timings(suite, timings, _COLUMNS, ratios)

        targets.each_at_least(3, f"torch over Gloo, {suite}", gloo)
        if suite == MAIN_SUITE:
            targets.mean_at_least(20, f"torch over Gloo, {suite}", gloo)
            what = "torch all_reduce over DeepSpeed"
            targets.mean_at_least(1.3, what, deepspeed)
            if "all_reduce" in plan.collectives and not deepspeed:
                targets.add(what, "a comparison", "its shared-memory path did not run", met=False)


def run_eight_ranks(plan: Plan, targets: Targets) -> None:
    timings = measure_cells(plan.cells(MAIN_SUITE, 8), plan.seconds, all_contenders=False)
    title = f"Eight ranks on {usable_cores()} cores"
    print(f"## {title}\n\nThrough torch.distributed; microseconds.\n")
    gloo = speedups(timings, "gloo", "shoal")
    print_timings(MAIN_SUITE, timings, _COLUMNS, {"over Gloo": gloo})
    targets.each_at_least(1, f"{title.lower()} over Gloo", gloo)


def measure_cells(
    cells: list[Cell], seconds: float, all_contenders: bool, place: Place | None = None
) -> Timings:
    ranks = cells[0].ranks
    lockstep = Lockstep(ranks)

    def work() -> Iterator[Result]:
        contenders = [backend_contender("shoal"), backend_contender("gloo")]
        if all_contenders:
            contenders.append(backend_contender("shoal", shared=True))
            if any(cell.collective == "all_reduce" for cell in cells):
                contenders.append(deepspeed_contender())
        for cell in cells:
            yield from measure(cell, contenders, lockstep, seconds)

    with spawn(work, ranks, "shoal", place) as results:
        return collect(results)
