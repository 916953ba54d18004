"""From bfloat16 gradients to new bfloat16 weights."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import shoal.optim
from benchmarks.gpu.bench import Bench, Call, check_close, kernels
from benchmarks.gpu.llama import blocks
from benchmarks.report import print_table
from shoal._native import native
from shoal.optim import _kernels, _passes

Tensors = list[torch.Tensor]

_RATE, _DECAY, _BETAS, _EPSILON, _MAX_NORM = 1e-3, 0.01, (0.9, 0.999), 1e-8, 1.0
_ADAMW: dict[str, Any] = {"lr": _RATE, "weight_decay": _DECAY, "betas": _BETAS, "eps": _EPSILON}

# The update reads and writes the weight, its master and two moments, and both passes read the
# gradient. On one rank the optimizer reads it from .grad, and does not widen it.
_PASSES, _WHOLE = "Shoal's two passes", "shoal.optim.AdamW"
_BYTES = 28 + 2 * 2

_INTRODUCTION = f"""## The step

AdamW with clipping on the {{:,}} parameters of four blocks, from bfloat16 gradients to new bfloat16
weights; median milliseconds. Torch runs `clip_grad_norm_`, a copy to the masters' gradients, its
fused AdamW and a copy back. The two passes are the norm and the update, which move
{_BYTES} bytes a parameter.
"""


def run(bench: Bench) -> None:
    start = [p.detach() for p in blocks(4, bench.shape, bench.device).parameters()]
    gradients = [bench.noise(*weight.shape) for weight in start]
    count = sum(weight.numel() for weight in start)
    makers: dict[str, tuple[bool, Callable[[Tensors, Tensors], Call]]] = {
        _PASSES: (True, _two_passes),
        _WHOLE: (True, _shoal),
        "with 8-bit moments": (True, partial(_shoal, state="float8")),
        "on torch's operators": (False, _shoal),
    }
    rows = []
    # Each meets torch in a round of its own, since the card cannot hold them all.
    for name, (uses_kernels, make) in makers.items():
        ours, theirs = ([weight.clone() for weight in start] for _ in range(2))
        with kernels(uses_kernels):
            times = bench.milliseconds(
                {name: make(ours, gradients), "torch": _torch(theirs, gradients)}, 3
            )
        for found, expected, first in zip(ours, theirs, start, strict=True):
            if first.dim() == 2:
                check_close(name, found.detach() - first, expected - first, 0.1)
        ratio = times["torch"] / times[name]
        rows.append([name, f"{times[name]:.2f}", f"{times['torch']:.2f}", f"{ratio:.2f}x"])
        if name in (_PASSES, _WHOLE):
            bench.at_least(1.5, f"{name} over torch", ratio)
            bench.reaches(0.85, name, _BYTES * count, times[name])
    print(_INTRODUCTION.format(count))
    print_table(["", "Shoal", "torch", "speed-up"], rows)


def _torch(weights: Tensors, gradients: Tensors) -> Call:
    masters = [weight.float() for weight in weights]
    narrow, wide = [g.clone() for g in gradients], [g.float() for g in gradients]
    for tensor, gradient in zip(weights + masters, narrow + wide, strict=True):
        tensor.grad = gradient
    optimizer = torch.optim.AdamW(masters, fused=True, **_ADAMW)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(weights, _MAX_NORM)
        torch._foreach_copy_(wide, narrow)
        optimizer.step()
        torch._foreach_copy_(weights, masters)

    return step


def _shoal(weights: Tensors, gradients: Tensors, **options: Any) -> Call:
    for weight in weights:
        weight.requires_grad_()
    optimizer = shoal.optim.AdamW(weights, max_grad_norm=_MAX_NORM, **_ADAMW, **options)

    def step() -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        optimizer.step()
        optimizer.zero_grad()

    return step


def _two_passes(weights: Tensors, gradients: Tensors) -> Call:
    settings = native.UpdateSettings.adam(_RATE, _DECAY, *_BETAS, _EPSILON, True, False, False)
    flat = [gradient.view(-1) for gradient in gradients]
    pieces = []
    for number, (weight, gradient) in enumerate(zip(weights, flat, strict=True)):
        master, mean, square = (torch.zeros_like(gradient, dtype=torch.float32) for _ in range(3))
        arrays = weight.view(-1), gradient, master, mean, square, None
        pieces.append(_passes.Piece(settings, 0, number, 0, *arrays))
    steps = itertools.count(1)

    def step() -> None:
        norm, number = _kernels.measure(flat)[0].sum().sqrt(), next(steps)
        factor = (_MAX_NORM / (norm + 1e-6)).clamp_(max=1)
        skip = (~norm.isfinite()).float()
        _passes.update([piece._replace(step=number) for piece in pieces], factor, skip)

    return step
