"""shoal.initialize against deepspeed.initialize, and against the optimizer that it wraps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import shoal
from benchmarks.deepspeed_peer import start_deepspeed
from benchmarks.network.cluster import two_hosts
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import Model, gpt2, small_tensors
from benchmarks.training.step import Entry, measure
from benchmarks.training.trainers import TRAINERS, Trainer, with_engine
from shoal.launch._spawn import Place

_LEAST_ON_ONE_NODE = 2.5
_LEAST_ON_TWO_HOSTS = 1.5
_MOST_OVERHEAD = 0.02

_OURS = Entry("shoal", kept=True)
_THEIRS = Entry("deepspeed", kept=False)
_BARE = Entry("optimizer", kept=True)

_TITLES = {
    _THEIRS: "DeepSpeed",
    Entry("deepspeed", kept=True): "DeepSpeed, kept",
    _OURS: "Shoal",
    Entry("alone", kept=True): "forward and backward alone, kept",
}

_INTRODUCTION = """## The engine at stage {stage}, {where}

GPT-2 124M in float32 on two ranks, 128 tokens a rank, with torch's fused AdamW and the same config;
median seconds a step. "Kept" gives DeepSpeed the freed memory that `shoal.init()` keeps. The
contenders alternate in the same processes, and their losses agree.
"""

_OVERHEAD_INTRODUCTION = """## The engine against shoal.optim

Two ranks on one node; median milliseconds a step. The two alternate in the same processes.
"""


def _against_deepspeed(
    plan: Plan, targets: Targets, stage: int, where: str, least: float, place: Place | None = None
) -> None:
    makers: dict[str, Callable[[Model], Trainer]] = {
        "shoal": partial(with_engine, shoal, stage),
        "deepspeed": lambda model: with_engine(start_deepspeed(), stage, model),
        "alone": TRAINERS["alone"],
    }
    recipe = gpt2(1, 128, plan.training.shrink)
    times = measure(recipe, list(_TITLES), "gloo", plan.training.rounds, place, makers)
    print(_INTRODUCTION.format(stage=stage, where=where))
    rows = [
        [title, f"{times[entry]:.3f}", f"{times[entry] / times[_OURS]:.2f}x"]
        for entry, title in _TITLES.items()
    ]
    print_table(["", "seconds", "/ Shoal"], rows)
    ratio = times[_THEIRS] / times[_OURS]
    what = f"the engine over DeepSpeed at stage {stage}, {where}"
    targets.add(what, f"{least}x", f"{ratio:.2f}x", ratio >= least)


def _on_two_hosts(plan: Plan, targets: Targets) -> None:
    with two_hosts(1) as cluster:
        _against_deepspeed(plan, targets, 3, "on two hosts", _LEAST_ON_TWO_HOSTS, cluster.place)


def _overhead(plan: Plan, targets: Targets) -> None:
    options = plan.training
    makers: dict[str, Any] = {
        "shoal": partial(with_engine, shoal, 2),
        "optimizer": TRAINERS["shoal"],
    }
    # Short steps get more rounds, and show a fixed cost that a long step's noise would hide.
    cases = {
        "50 layers of width 32": (small_tensors(shrink=True), 300),
        "1,000 layers of width 32": (small_tensors(options.shrink), 30),
        "GPT-2 124M": (gpt2(1, 128, options.shrink), 5),
    }
    rows = []
    for title, (recipe, factor) in cases.items():
        times = measure(recipe, [_BARE, _OURS], "shoal", factor * options.rounds, makers=makers)
        added = times[_OURS] / times[_BARE] - 1
        rows.append([title, *(f"{1e3 * times[e]:,.2f}" for e in (_BARE, _OURS)), f"{added:+.1%}"])
        what = f"what the engine adds to a step, {title}"
        targets.add(what, f"under {_MOST_OVERHEAD:.0%}", f"{added:+.1%}", added < _MOST_OVERHEAD)
    print(_OVERHEAD_INTRODUCTION)
    print_table(["", "shoal.optim", "the engine", "added"], rows)


SECTIONS: dict[str, Callable[[Plan, Targets], None]] = {
    **{
        f"engine-stage{stage}": partial(
            _against_deepspeed, stage=stage, where="on one node", least=_LEAST_ON_ONE_NODE
        )
        for stage in (1, 2, 3)
    },
    "engine-hosts": _on_two_hosts,
    "engine-overhead": _overhead,
}
