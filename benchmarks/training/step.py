"""The time of a whole training step on two ranks."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import Model, Recipe, gpt2, small_tensors
from benchmarks.training.options import PEERS
from benchmarks.training.timing import median_seconds
from benchmarks.training.trainers import TRAINERS, Trainer, keep_freed_memory
from shoal._command import CommandError
from shoal.launch._spawn import Place, spawn

_NAMES = {"alone": "forward and backward alone", "shoal": "Shoal", **PEERS}
_BACKEND_NAMES = {"gloo": "Gloo", "shoal": "the shoal backend"}

_LEAST_SPEEDUPS = {"zero2": 2.5, "fsdp2": 2, "ddp": 1.25}
_MOST_OVERHEAD = 1.15
_LOSS_TOLERANCE = 1e-3

_INTRODUCTION = """## A training step

GPT-2 124M in float32 on two ranks, 128 tokens a rank; median seconds. The peers use torch's fused
AdamW, and DDP has `gradient_as_bucket_view`. "Kept" is with the freed memory that `shoal.init()`
keeps. A table's contenders alternate in the same processes, and their losses agree.
"""


class Entry(NamedTuple):
    trainer: str
    kept: bool


_OURS = Entry("shoal", kept=True)
_ALONE = Entry("alone", kept=True)

_Times = dict[Entry, float]


def run_gpt2(plan: Plan, targets: Targets) -> None:
    options = plan.training
    recipe = gpt2(1, 128, options.shrink)
    print(_INTRODUCTION)
    for backend in options.backends:
        trainers = ["alone", "shoal", *options.peers] if backend == "gloo" else options.peers
        entries = [Entry(name, kept) for name in trainers for kept in (False, True)]
        times = measure(recipe, list(dict.fromkeys([*entries, _OURS])), backend, options.rounds)
        print(f"### Peers on {_BACKEND_NAMES[backend]}\n")
        _print(times)
        if backend == "gloo":
            _judge(times, targets)


def run_compute_heavy(plan: Plan, targets: Targets) -> None:
    print(
        "## A compute-heavy step\n\nGPT-2 124M on two ranks, 512 tokens a rank, against the "
        "fastest peer, on Gloo; median seconds.\n"
    )
    peers = [peer for peer in plan.training.peers if peer == "ddp"]
    run_kept(gpt2(4, 128, plan.training.shrink), peers, plan.training.rounds)


def run_small_tensors(plan: Plan, targets: Targets) -> None:
    print(
        "## A step on thousands of small tensors\n\n1,000 linear layers of width 32 on two ranks, "
        "128 rows a rank, with the peers on Gloo; median seconds.\n"
    )
    run_kept(small_tensors(plan.training.shrink), plan.training.peers, 2 * plan.training.rounds)


def run_kept(recipe: Recipe, peers: list[str], rounds: int, place: Place | None = None) -> None:
    entries = [_ALONE, _OURS, *(Entry(peer, kept=True) for peer in peers)]
    _print(measure(recipe, entries, "gloo", rounds, place))


def measure(
    recipe: Recipe,
    entries: list[Entry],
    backend: str,
    rounds: int,
    place: Place | None = None,
    makers: Mapping[str, Callable[[Model], Trainer]] = TRAINERS,
    ranks: int = 2,
) -> _Times:
    def work() -> Iterator[tuple[_Times, dict[str, list[float]]]]:
        model = recipe()
        losses: dict[str, list[float]] = {entry.trainer: [] for entry in entries}
        trainers = {name: makers[name](copy.deepcopy(model)) for name in losses}
        del model

        def step(name: str) -> None:
            losses[name].append(trainers[name].step(len(losses[name])))

        def prepare(entry: Entry) -> None:
            keep_freed_memory(entry.kept)
            # A first step makes the state, and turning the setting off empties what was kept.
            if not losses[entry.trainer] or (entry.kept and not all(e.kept for e in entries)):
                step(entry.trainer)

        calls = {entry: partial(step, entry.trainer) for entry in entries}
        yield median_seconds(calls, rounds, prepare), losses

    with spawn(work, ranks, backend, place) as results:
        ((times, losses),) = results
    for name in losses.keys() - {"alone"}:
        for number, pair in enumerate(zip(losses["shoal"], losses[name], strict=False)):
            if not math.isclose(*pair, rel_tol=_LOSS_TOLERANCE):
                raise CommandError(f"Shoal and {name} have losses {pair} at step {number}")
    return times


def _print(times: _Times) -> None:
    settings = sorted({entry.kept for entry in times})
    heads = ["kept" if kept else "default allocator" for kept in settings]
    rows = []
    for name, title in _NAMES.items():
        seconds = [times.get(Entry(name, kept)) for kept in settings]
        if any(seconds):
            figures = [f"{each:.3f}" if each else "" for each in seconds]
            ratios = [f"{each / times[_OURS]:.2f}x" if each else "" for each in seconds]
            rows.append([title, *figures, *ratios])
    print_table(["", *heads, *(f"{head} / Shoal, kept" for head in heads)], rows)


def _judge(times: _Times, targets: Targets) -> None:
    for peer, least in _LEAST_SPEEDUPS.items():
        if seconds := times.get(Entry(peer, kept=False)):
            ratio = seconds / times[_OURS]
            what = f"a step over {PEERS[peer]} on Gloo"
            targets.add(what, f"{least}x", f"{ratio:.2f}x", ratio >= least)
    for kept, setting in [(True, "both keeping freed memory"), (False, "neither keeping it")]:
        ratio = times[Entry("shoal", kept)] / times[Entry("alone", kept)]
        what = f"a step against forward and backward alone, {setting}"
        targets.add(what, f"at most {_MOST_OVERHEAD}x", f"{ratio:.2f}x", ratio <= _MOST_OVERHEAD)
