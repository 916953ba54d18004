"""Float8 casts and layers of odd shapes, types and layouts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.float8.arithmetic import cast_pairs, layer_calls, seconds_of
from benchmarks.plan import Plan
from benchmarks.report import Targets
from benchmarks.training.trainers import keep_freed_memory
from benchmarks.wide.timings import Timings
from shoal.float8._recipes import RECIPES

_METHOD = """\
One thread, against eager torchao, or for `dequantize` torch's cast and product with the
scale. A layer of shape M x N
runs forward and backward on M tokens, with N inputs and outputs."""

_SHAPES = {(3, 7): 200, (131, 259): 20, (2003, 1021): 1}


def run(plan: Plan, targets: Targets) -> None:
    timings = Timings("Float8", _METHOD)
    timings.add_from_process(partial(_measure, plan.training.rounds))
    timings.print(targets)


def _scaled(cast: Callable[[], Any]) -> Callable[[], object]:
    scale = torch.tensor(0.5)
    return lambda: cast().mul_(scale)


def _measure(rounds: int) -> Iterator[tuple[str, str, dict[str, float]]]:
    keep_freed_memory(True)
    for (rows, columns), repeats in _SHAPES.items():
        size, values = f"{rows:,} x {columns:,}", torch.randn(rows, columns)
        inputs = {"float32": values, "bfloat16": values.bfloat16(), "transposed": values.t()}
        for kind, tensor in inputs.items():
            for name, ours, theirs in cast_pairs(tensor):
                calls = {"Shoal": ours, "peer": _scaled(theirs) if name == "dequantize" else theirs}
                yield f"{name}, {kind}", size, seconds_of(calls, repeats, rounds)
        times = seconds_of(layer_calls(rows, columns, columns), -(-repeats // 4), rounds)
        for recipe in RECIPES:
            pair = {name: times[f"{name}, {recipe}"] for name in ("Shoal", "torchao")}
            yield f"a {recipe} layer", size, pair
