"""Trains the demo's model on real text with each use of float8, and draws the curves."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
from benchmarks.plan import BUILD, Plan
from benchmarks.report import Targets, print_table
from shoal._command import CommandError
from shoal.demo.model import Gpt
from shoal.demo.text import python_reference
from shoal.float8._recipes import RECIPES
from shoal.launch._spawn import spawn

VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {},
    **{recipe: {"recipe": recipe} for recipe in RECIPES},
    "bfloat16 wire": {"wire": "bfloat16"},
    "float8 wire": {"wire": "float8"},
    "8-bit moments": {"state": "float8"},
}

_SEEDS = 3
_STEPS = 1000
_EVERY = 100
_BATCH = 8
_CONTEXT = 32
_LEARNING_RATE = 3e-3
_MOST_GAP = 0.01

_INTRODUCTION = f"""## Convergence

The demo's model learns the bytes of Python's language reference, of which every 20th paragraph is
held out, for {_STEPS:,} steps of {_BATCH * _CONTEXT} tokens. A seed sets the weights and batches.
The recipes convert every linear layer, and the wires join two nodes that each take half of a batch.
The figures are the final held-out loss, in nats a byte.
"""

# The held-out loss after every so many steps, for each seed.
Curves = list[list[float]]


def _windows() -> tuple[torch.Tensor, torch.Tensor]:
    # The reference repeats itself, which would put held-out text among the rest.
    paragraphs = list(dict.fromkeys(python_reference().split(b"\n\n")))
    held_out = paragraphs[::20]
    del paragraphs[::20]
    train, test = (
        torch.frombuffer(bytearray(b"\n\n".join(text)), dtype=torch.uint8).long()
        for text in (paragraphs, held_out)
    )
    return train.unfold(0, _CONTEXT + 1, 1), test.unfold(0, _CONTEXT + 1, _CONTEXT)


def _loss(model: Gpt, batch: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def _train(seed: int, steps: int, recipe: str | None = None, **options: Any) -> Iterator[float]:
    train, test = _windows()
    torch.manual_seed(seed)
    model = Gpt()
    if recipe:
        shoal.float8.convert(model, recipe)
    optimizer = shoal.optim.AdamW(model.parameters(), max_grad_norm=1, **options)
    for step in range(1, steps + 1):
        warm_up, cool_down = step / (0.05 * steps), (steps - step + 1) / (0.5 * steps)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warm_up, 1, cool_down)
        batch = train[torch.randint(len(train), (_BATCH,))]
        optimizer.zero_grad()
        _loss(model, batch.chunk(dist.get_world_size())[dist.get_rank()]).backward()
        optimizer.step()
        if step % _EVERY == 0 and dist.get_rank() == 0:
            with torch.no_grad():
                yield fmean(_loss(model, part).item() for part in test.tensor_split(16))


def measure(variant: str, steps: int = _STEPS) -> Curves:
    def work() -> Iterator[list[float]]:
        torch.set_num_threads(1)
        if shoal.node_of(dist.get_world_size() - 1) != dist.get_world_size() - 1:
            raise CommandError("the ranks share a node, so would not use the wire")
        for seed in range(_SEEDS):
            yield list(_train(seed, steps, **VARIANTS[variant]))

    def on_its_own_node(rank: int) -> None:
        os.environ["SHOAL_SPLIT"] = "2"

    ranks, place = (2, on_its_own_node) if "wire" in VARIANTS[variant] else (1, None)
    with spawn(work, ranks, "shoal", place) as results:
        return list(results)


def _draw(curves: dict[str, Curves], path: Path) -> None:
    from matplotlib.figure import Figure

    means = {name: list(map(fmean, zip(*seeds, strict=True))) for name, seeds in curves.items()}
    steps = [_EVERY * (i + 1) for i in range(len(means["float32"]))]
    figure = Figure(figsize=(9.5, 3.4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for name, mean in means.items():
        losses.plot(steps, mean, label=name)
        gaps.plot(steps, [100 * (a / b - 1) for a, b in zip(mean, means["float32"], strict=True)])
    gaps.axhspan(-100 * _MOST_GAP, 100 * _MOST_GAP, color="0.93")
    losses.set(xlabel="step", ylabel=f"held-out loss, mean of {_SEEDS} seeds")
    gaps.set(xlabel="step", ylabel="% above float32")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=100)


def report(curves: dict[str, Curves], targets: Targets) -> None:
    finals = {name: [curve[-1] for curve in seeds] for name, seeds in curves.items()}
    rows = []
    for name, losses in finals.items():
        gap = fmean(losses) / fmean(finals["float32"]) - 1
        rows.append([name, *(f"{loss:.4f}" for loss in [*losses, fmean(losses)]), f"{gap:+.2%}"])
        if name != "float32":
            what, bound = f"held-out loss, {name}", f"within {_MOST_GAP:.0%}"
            targets.add(what, bound, f"{gap:+.2%}", abs(gap) <= _MOST_GAP)
    print(_INTRODUCTION)
    print_table(["", *(f"seed {seed}" for seed in range(_SEEDS)), "mean", "over float32"], rows)
    _draw(curves, BUILD / "float8-convergence.png")
    print("The curves are in build/float8-convergence.png.\n")


def run(plan: Plan, targets: Targets) -> None:
    steps = _EVERY if plan.training.shrink else _STEPS
    report({variant: measure(variant, steps) for variant in VARIANTS}, targets)
