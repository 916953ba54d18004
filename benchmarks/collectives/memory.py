"""How much memory a group takes."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from benchmarks.plan import MAIN_SUITE, Plan
from benchmarks.report import Targets, print_table
from shoal.bench.cells import Cell
from shoal.bench.measure import new_group
from shoal.bench.sizes import format_size
from shoal.bench.workload import Workload
from shoal.launch._spawn import spawn

_IDLE_GROUPS = 16
_IDLE_LIMIT_MIB = 1
_STAGING_LIMIT_MIB = 16


def run(plan: Plan, targets: Targets) -> None:
    figures = {}
    for ranks in (2, 8):
        cells = plan.cells(MAIN_SUITE, ranks)
        with spawn(partial(_measure, cells), ranks, "shoal") as results:
            figures[ranks] = list(results)

    largest = format_size(max(cell.size for cell in cells))
    print(
        "## Memory\n\nThe growth in the ranks' proportional set size for one more group, in MiB a "
        f"rank: after a\nbarrier, and after every collective at every size up to {largest}.\n"
    )
    rows = [[str(ranks), *(f"{mib:.2f}" for mib in pair)] for ranks, pair in figures.items()]
    print_table(["ranks", "idle", "after use"], rows, text_columns=0)

    idle, used = map(max, zip(*figures.values(), strict=True))
    limit = _IDLE_LIMIT_MIB
    targets.add("an idle group", f"under {limit} MiB a rank", f"{idle:.2f} MiB", idle < limit)
    limit = _STAGING_LIMIT_MIB
    targets.add("a group in use", f"at most {limit} MiB a rank", f"{used:.2f} MiB", used <= limit)


def _measure(cells: list[Cell]) -> Iterator[float]:
    """Yields the size of an idle group, then of one that has run the cells."""
    # Two buffers serve all cells, so that the heap is the same before and after.
    buffers = [torch.zeros(max(cell.count for cell in cells)) for _ in range(2)]

    def allocate(count: int, dtype: torch.dtype) -> torch.Tensor:
        buffers.reverse()
        return buffers[0][:count].view(dtype)

    workloads = [Workload(cell, allocate) for cell in cells]

    def growth(groups: int, workloads: list[Workload]) -> float:
        before = _mean_mebibytes()
        for _ in range(groups):
            group = new_group("shoal")
            dist.barrier(group)
            for workload in workloads:
                workload.call_on(group)()
        return (_mean_mebibytes() - before) / groups

    growth(1, workloads)  # Pays for what a process needs only once, such as pages of code.
    yield growth(_IDLE_GROUPS, [])
    yield growth(1, workloads)


def kernel_mebibytes(path: str, name: str) -> float:
    """From a file of lines like "Pss: 12 kB"."""
    return int(re.findall(rf"^{name}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)[0]) / 1024


def _mean_mebibytes() -> float:
    dist.barrier()
    size = torch.tensor(kernel_mebibytes("/proc/self/smaps_rollup", "Pss"))
    dist.all_reduce(size, dist.ReduceOp.AVG)
    return size.item()
