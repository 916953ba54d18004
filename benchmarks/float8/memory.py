"""What 8-bit moments save, and what a narrow wire adds."""

import ctypes
import gc
from collections.abc import Iterator

import torch

import shoal.optim
from benchmarks.network.cluster import two_hosts
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.memory import TOKENS, node_total
from benchmarks.training.models import gpt2
from benchmarks.training.timing import median_seconds
from benchmarks.training.trainers import TRAINERS, keep_freed_memory
from shoal.launch._spawn import Place, spawn

_MOST_BYTES = 10.5
_COLUMNS = ["resident", "in use"]
_UPDATED = 2**25

_INTRODUCTION = """## Memory with 8-bit moments and with a narrow wire

GPT-2 124M in float32 with AdamW on two ranks; bytes a parameter on each node, with no freed memory
kept. "Resident" is the ranks' Pss after two steps, less that at their start. "In use" is the same
after `malloc_trim`, without the freed gradients that glibc happens to hold on to.
"""


def _held(trainer: str, shrink: bool, nodes: int = 1, place: Place | None = None) -> list[float]:
    recipe = gpt2(1, TOKENS, shrink)

    def work() -> Iterator[list[float]]:
        gc.freeze()  # A collection would copy the pages that the ranks share with their parent.
        keep_freed_memory(False)
        start = node_total("smaps_rollup", "Pss")
        model = recipe()
        training = TRAINERS[trainer](model)
        training.step(0)
        training.step(1)
        marks = [node_total("smaps_rollup", "Pss")]
        ctypes.CDLL(None).malloc_trim(0)
        marks.append(node_total("smaps_rollup", "Pss"))
        count = sum(parameter.numel() for parameter in model.parameters())
        yield [(mark - start) * 2**20 / count / nodes for mark in marks]

    with spawn(work, 2, "shoal", place) as results:
        (figures,) = results
    return figures


def _update_seconds() -> Iterator[dict[str, float]]:
    torch.set_num_threads(1)
    weights = torch.nn.Parameter(torch.randn(_UPDATED))
    weights.grad = torch.randn(_UPDATED)
    optimizers = {
        "float32": shoal.optim.AdamW([weights]),
        "8-bit": shoal.optim.AdamW([weights], state="float8"),
    }
    yield median_seconds({name: optimizer.step for name, optimizer in optimizers.items()}, 9)


def run(plan: Plan, targets: Targets) -> None:
    shrink = plan.training.shrink
    packed = _held("shoal-state-float8", shrink)
    for name, held in zip(_COLUMNS, packed, strict=True):
        what = f"bytes a parameter {name} with 8-bit moments"
        targets.add(what, f"at most {_MOST_BYTES}", f"{held:.2f}", held <= _MOST_BYTES)
    rows = [("1", "", _held("shoal", shrink)), ("1", 'state="float8"', packed)]
    with two_hosts(1) as cluster:
        rows.append(("2", "", _held("shoal", shrink, 2, cluster.place)))
        rows.append(("2", 'wire="float8"', _held("shoal-wire-float8", shrink, 2, cluster.place)))
    print(_INTRODUCTION)
    table = ([nodes, options, *(f"{each:.2f}" for each in held)] for nodes, options, held in rows)
    print_table(["nodes", "options", *_COLUMNS], table, text_columns=2)

    with spawn(_update_seconds, 1, "shoal") as results:
        (times,) = results
    figures = (f"{1e9 * t / _UPDATED:.2f} ns with {name} moments" for name, t in times.items())
    print(f"On one thread, `step()` takes for each parameter {' and '.join(figures)}.\n")
