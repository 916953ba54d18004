"""What 8-bit moments save, and what a narrow wire adds."""

from collections.abc import Iterator

import torch

import shoal.optim
from benchmarks.network.cluster import two_hosts
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.memory import TOKENS, measure
from benchmarks.training.models import gpt2
from benchmarks.training.timing import median_seconds
from shoal._launch import Place, launch

_MOST_BYTES = 10.5
_UPDATED = 2**25

_INTRODUCTION = """## Memory with 8-bit moments and with a narrow wire

GPT-2 124M in float32 with AdamW on two ranks; bytes a parameter on each node. That is the ranks'
Pss after backward, less that before the model was built, with no freed memory kept.
"""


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
    recipe = gpt2(1, TOKENS, plan.training.shrink)
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in recipe().parameters())

    def each(trainer: str, nodes: int = 1, place: Place | None = None) -> float:
        (usage,) = measure(recipe, trainer, 2, [False], place)
        return usage.held * 2**20 / count / nodes

    packed = each("shoal-state-float8")
    what, bound = "bytes a parameter with 8-bit moments", f"at most {_MOST_BYTES}"
    targets.add(what, bound, f"{packed:.2f}", packed <= _MOST_BYTES)
    rows = [("1", "", each("shoal")), ("1", 'state="float8"', packed)]
    with two_hosts(1) as cluster:
        rows.append(("2", "", each("shoal", 2, cluster.place)))
        rows.append(("2", 'wire="float8"', each("shoal-wire-float8", 2, cluster.place)))
    print(_INTRODUCTION)
    table = ([nodes, options, f"{held:.2f}"] for nodes, options, held in rows)
    print_table(["nodes", "options", "bytes"], table, text_columns=2)

    with launch(_update_seconds, 1, "shoal") as results:
        (times,) = results
    figures = (f"{1e9 * t / _UPDATED:.2f} ns with {name} moments" for name, t in times.items())
    print(f"On one thread, `step()` takes for each parameter {' and '.join(figures)}.\n")
