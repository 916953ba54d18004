"""Narrow formats between two hosts at 1 Gbit/s."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import shoal.float8
from benchmarks.network.cluster import GIGABIT, two_hosts
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import gpt2
from benchmarks.training.timing import median_seconds
from benchmarks.training.trainers import TRAINERS, keep_freed_memory
from shoal.launch._spawn import spawn

_COUNTS = {"64 MiB": 2**24, "256 KiB": 2**16}
_LEAST_ALL_REDUCE = 3.5
_LEAST_STEP = 2.5
_STEPS = {
    "ddp": "DDP on Gloo",
    "ddp-hook": "DDP on Shoal with the float8 hook",
    "shoal": "shoal.optim",
    "shoal-wire-bfloat16": 'shoal.optim, wire="bfloat16"',
    "shoal-wire-float8": 'shoal.optim, wire="float8"',
}

_COLLECTIVES = """## Narrow collectives at 1 Gbit/s

Float32 tensors on two hosts with one rank each; median milliseconds, and the speed-up over Shoal's
exact call. The size is the whole vector's.
"""

_STEP = """## A step with a narrow wire at 1 Gbit/s

GPT-2 124M in float32 on two hosts with one rank each, 128 tokens a rank; median seconds.
"""


def run_collectives(plan: Plan, targets: Targets) -> None:
    def work() -> Iterator[tuple[str, str, dict[str, float]]]:
        for size, count in _COUNTS.items():
            whole, part = torch.randn(count), torch.randn(count // 2)
            cases: list[tuple[str, Any, tuple[Any, ...]]] = [
                ("all_reduce", dist.all_reduce, (whole, dist.ReduceOp.AVG)),
                ("reduce_scatter", dist.reduce_scatter_tensor, (part, whole)),
                ("all_gather", dist.all_gather_into_tensor, (whole, part)),
            ]
            for name, exact, arguments in cases:
                calls = {"exact": partial(exact, *arguments)}
                for wire in ("bfloat16", "float8"):
                    calls[wire] = partial(getattr(shoal.float8, name), *arguments, wire=wire)
                # The link lets a burst through after a pause, so short calls run back to back.
                repeats = max(2**22 // count, 1)
                runs = {
                    wire: lambda call=call, repeats=repeats: [call() for _ in range(repeats)]
                    for wire, call in calls.items()
                }
                times = median_seconds(runs, plan.training.rounds + 2)
                yield name, size, {wire: seconds / repeats for wire, seconds in times.items()}

    rows = []
    with two_hosts(1, GIGABIT) as cluster, spawn(work, 2, "shoal", cluster.place) as results:
        for name, size, times in results:
            figures = (f"{1e3 * t:.2f} ({times['exact'] / t:.2f}x)" for t in times.values())
            rows.append([name, size, *figures])
            if (name, size) == ("all_reduce", "64 MiB"):
                ratio, least = times["exact"] / times["float8"], _LEAST_ALL_REDUCE
                what = "1 Gbit/s, float8 all_reduce of 64 MiB over float32"
                targets.add(what, f"{least}x", f"{ratio:.2f}x", ratio >= least)
    print(_COLLECTIVES)
    print_table(["collective", "size", "exact", "bfloat16", "float8"], rows, text_columns=2)


def run_step(plan: Plan, targets: Targets) -> None:
    recipe = gpt2(1, 128, plan.training.shrink)

    def work() -> Iterator[tuple[str, float, float]]:
        keep_freed_memory(True)
        model = recipe()
        for name in _STEPS:  # One after another, since they do not fit in memory together.
            trainer = TRAINERS[name](copy.deepcopy(model))
            losses = [trainer.step(0), trainer.step(1)]
            step = {name: lambda run=trainer.step, seen=losses: seen.append(run(len(seen)))}
            yield name, median_seconds(step, plan.training.rounds)[name], losses[-1]
            del trainer, step

    with two_hosts(1, GIGABIT) as cluster, spawn(work, 2, "gloo", cluster.place) as results:
        measured = {name: (seconds, loss) for name, seconds, loss in results}
    ratios = {name: measured["ddp"][0] / seconds for name, (seconds, _) in measured.items()}
    rows = [
        [_STEPS[name], f"{seconds:.2f}", f"{ratios[name]:.2f}x", f"{loss:.4f}"]
        for name, (seconds, loss) in measured.items()
    ]
    print(_STEP)
    print_table(["", "seconds", "over DDP on Gloo", "last loss"], rows)
    ratio, what = ratios["shoal-wire-float8"], "1 Gbit/s, a step with float8 over DDP on Gloo"
    targets.add(what, f"{_LEAST_STEP}x", f"{ratio:.2f}x", ratio >= _LEAST_STEP)
