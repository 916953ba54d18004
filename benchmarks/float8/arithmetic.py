"""The casts and a linear layer on one thread, against torch and torchao."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

import shoal.float8
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.timing import median_seconds
from benchmarks.training.trainers import keep_freed_memory
from shoal.float8._recipes import RECIPES
from shoal.launch._spawn import spawn

_E4M3 = torch.float8_e4m3fn
_SMALL, _LARGE = (25, 40), (4096, 4096)
_MOST_LAYER_COST = 1.15

_CASTS = """## Float8 casts

Between float32 and e4m3 on one thread; median microseconds. Each call allocates its result. "Kept"
is with the freed memory that `shoal.init()` keeps, which spares both sides their page faults. The
peer is torchao in eager mode, and for decoding torch's plain cast, which applies no scale.
"""

_LAYER = """## A float8 linear layer

Forward and backward in float32 on one thread; median milliseconds, and the cost relative to the
unconverted layer.
"""

_Call = Callable[[], object]


def seconds_of(calls: Mapping[str, _Call], repeats: int, rounds: int) -> dict[str, float]:
    def repeat(call: _Call) -> None:
        for _ in range(repeats):
            call()

    torch.set_num_threads(1)
    for call in calls.values():
        call()
    times = median_seconds({name: partial(repeat, call) for name, call in calls.items()}, rounds)
    return {name: seconds / repeats for name, seconds in times.items()}


def cast_pairs(values: torch.Tensor) -> Iterator[tuple[str, _Call, _Call]]:
    from torchao.float8.config import ScalingGranularity
    from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    ours: Any = partial(shoal.float8.quantize, values, _E4M3)
    theirs = partial(hp_tensor_to_float8_dynamic, values, _E4M3, None)
    yield "quantize, tensor", ours, theirs
    for name, dim in {"row": -1, "column": 0}.items():
        along = partial(theirs, scaling_granularity=ScalingGranularity.AXISWISE, axiswise_dim=dim)
        yield f"quantize, {name}", partial(ours, name), along
    if values.shape[-1] % 32 == 0:
        yield "quantize, mx", partial(ours, "mx"), partial(to_mx, values, _E4M3, 32)
    quantized = ours()
    yield "dequantize", partial(shoal.float8.dequantize, quantized), quantized.data.float


def run_casts(plan: Plan, targets: Targets) -> None:
    def work() -> Iterator[tuple[str, int, bool, dict[str, float]]]:
        for shape, kept in [(_SMALL, False), (_LARGE, False), (_LARGE, True)]:
            keep_freed_memory(kept)
            values = torch.randn(shape)
            repeats = 500 if shape == _SMALL else 1
            for name, ours, theirs in cast_pairs(values):
                calls = {"Shoal": ours, "peer": theirs}
                yield (
                    name,
                    values.numel(),
                    kept,
                    seconds_of(calls, repeats, 3 * plan.training.rounds),
                )

    rows = []
    with spawn(work, 1, "shoal") as results:
        for name, count, kept, times in results:
            ratio = times["peer"] / times["Shoal"]
            size = f"{count:,}{', kept' * kept}"
            rows.append([name, size, *(f"{1e6 * t:,.1f}" for t in times.values()), f"{ratio:.1f}x"])
            least = 1 if count <= 1000 else 4 if name == "dequantize" else 10
            if not kept:
                targets.add(f"{name} of {size}", f"{least}x", f"{ratio:.1f}x", ratio >= least)
    print(_CASTS)
    print_table(["", "elements", "Shoal", "peer", "speed-up"], rows, text_columns=2)


def layer_calls(tokens: int, inputs: int, outputs: int) -> dict[str, _Call]:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    input, gradient = torch.randn(tokens, inputs, requires_grad=True), torch.randn(tokens, outputs)
    plain = torch.nn.Linear(inputs, outputs)
    layers = {"float32": plain}
    for recipe in RECIPES:
        layers[f"Shoal, {recipe}"] = layer = copy.deepcopy(plain)
        shoal.float8.convert(layer, recipe)
        config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
        layers[f"torchao, {recipe}"] = convert_to_float8_training(
            copy.deepcopy(plain), config=config
        )

    def both_ways(layer: torch.nn.Module) -> None:
        torch.autograd.grad(layer(input), [input, *layer.parameters()], gradient)

    return {name: partial(both_ways, layer) for name, layer in layers.items()}


def run_layer(plan: Plan, targets: Targets) -> None:
    shapes = {(512, 1024, 4096): 1, (128, 256, 256): 50}

    def work() -> Iterator[dict[str, float]]:
        for shape, repeats in shapes.items():
            yield seconds_of(layer_calls(*shape), repeats, 3 * plan.training.rounds)

    with spawn(work, 1, "shoal") as results:
        columns = list(results)
    costs = [{name: t / times["float32"] for name, t in times.items()} for times in columns]
    rows = [
        [
            name,
            *(f"{1e3 * t[name]:.2f} ({c[name]:.2f}x)" for t, c in zip(columns, costs, strict=True)),
        ]
        for name in columns[0]
    ]
    print(_LAYER)
    print_table(["", *("{} tokens, {} to {}".format(*shape) for shape in shapes)], rows)
    for recipe in RECIPES:
        cost = costs[0][f"Shoal, {recipe}"]
        what, bound = f"a {recipe} layer against float32", f"at most {_MOST_LAYER_COST}x"
        targets.add(what, bound, f"{cost:.2f}x", cost <= _MOST_LAYER_COST)
