"""How time and memory grow from a usual size to ten times that."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import shoal.optim
from benchmarks.plan import BUILD, Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.checkpoint import extra_mebibytes
from benchmarks.training.timing import median_seconds
from benchmarks.wide.timings import format_seconds
from shoal.bench.measure import new_group
from shoal.launch._spawn import spawn

_INTRODUCTION = """### At ten times the size

Two ranks. Each size has new processes. Memory is the most that a rank's resident memory rose in the
first call, in MiB. Growth is the ratio of the times, for which 10 is in proportion.
"""

# Noise, and caches that hold the usual size but not ten times that.
_MOST_GROWTH = 15
_MEMORY_NOISE_MIB = 4

_Call = Callable[[], object]


class _Job(NamedTuple):
    usual: int
    prepare: Callable[[int, Path], _Call]


def _all_reduce(mebibytes: int, _: Path) -> _Call:
    return partial(dist.all_reduce, torch.zeros(mebibytes << 18))


def _exchange(pieces: list[torch.Tensor]) -> None:
    """Tags are received in the reverse of the order that they are sent in."""
    peer, tags = 1 - dist.get_rank(), range(len(pieces) // 2)
    works = [dist.isend(pieces[tag], peer, tag=tag) for tag in tags]
    works += [dist.irecv(pieces[-1 - tag], peer, tag=tag) for tag in reversed(tags)]
    for work in filter(None, works):
        work.wait()


def _message(mebibytes: int, _: Path) -> _Call:
    return partial(_exchange, list(torch.zeros(2, mebibytes << 18)))


def _messages(count: int, _: Path) -> _Call:
    return partial(_exchange, list(torch.zeros(2 * count, 16)))


def _in_flight(count: int, _: Path) -> _Call:
    pieces = list(torch.zeros(count, 16))
    return lambda: [it.wait() for it in [dist.all_reduce(piece, async_op=True) for piece in pieces]]


def _groups(count: int, _: Path) -> _Call:
    def call() -> None:
        for group in [new_group("shoal") for _ in range(count)]:
            dist.destroy_process_group(group)

    return call


def _model(count: int, length: int) -> torch.nn.ParameterList:
    return torch.nn.ParameterList(torch.ones(length) for _ in range(count))


def _making(count: int, _: Path) -> _Call:
    models = [list(_model(count, 50)) for _ in range(8)]
    return lambda: shoal.optim.AdamW(models.pop())


def _training(model: torch.nn.Module) -> tuple[_Call, shoal.optim.AdamW]:
    weights = list(model.parameters())
    optimizer, gradients = shoal.optim.AdamW(weights), [torch.ones_like(it) for it in weights]

    def step() -> None:
        torch.autograd.backward(weights, gradients)
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer


def _checkpoint(model: torch.nn.Module, folder: Path) -> _Call:
    step, optimizer = _training(model)
    step()

    def call() -> None:
        shoal.save_checkpoint(folder / "checkpoint", model, optimizer)
        shoal.load_checkpoint(folder / "checkpoint", model, optimizer)

    return call


def _cast(millions: int, _: Path) -> _Call:
    return partial(shoal.float8.quantize, torch.ones(millions * 1000, 1000), torch.float8_e4m3fn)


_JOBS = {
    "all_reduce of {:,} MiB": _Job(128, _all_reduce),
    "a message of {:,} MiB": _Job(64, _message),
    "{:,} messages in flight": _Job(2000, _messages),
    "{:,} calls in flight": _Job(2000, _in_flight),
    "making {:,} groups": _Job(20, _groups),
    "making an optimizer of {:,} tiny parameters": _Job(2000, _making),
    "a step on {:,} tiny parameters": _Job(2000, lambda n, _: _training(_model(n, 50))[0]),
    "a step on {:,}M weights": _Job(20, lambda n, _: _training(_model(n, 10**6))[0]),
    "save and load, {:,} tiny parameters": _Job(1000, lambda n, at: _checkpoint(_model(n, 50), at)),
    "save and load, {:,}M weights": _Job(10, lambda n, at: _checkpoint(_model(n, 10**6), at)),
    "a float8 cast of {:,}M values": _Job(16, _cast),
}


def run(plan: Plan, targets: Targets) -> None:
    rows = []
    for name, job in _JOBS.items():
        usual = max(1, job.usual // 20) if plan.training.shrink else job.usual
        (time, memory), (long_time, long_memory) = (_measure(job, usual * k) for k in (1, 10))
        growth, what = long_time / time, name.format(usual)
        times = map(format_seconds, (time, long_time))
        rows.append([what, *times, f"{growth:.1f}x", f"{memory:,.0f}", f"{long_memory:,.0f}"])
        met = growth <= _MOST_GROWTH and long_memory <= 10 * (memory + _MEMORY_NOISE_MIB)
        measured = f"{growth:.1f}x the time; {memory:,.0f} and {long_memory:,.0f} MiB"
        wanted = f"at most {_MOST_GROWTH}x the time and 10x the memory"
        targets.add(f"ten times {what}", wanted, measured, met)
    print(_INTRODUCTION)
    print_table(["usual size", "time", "at ten times", "growth", "memory", "at ten times"], rows)


def _measure(job: _Job, size: int) -> tuple[float, float]:
    def work() -> Iterator[tuple[float, float]]:
        call = job.prepare(size, Path(folder))
        memory = extra_mebibytes(call)
        yield median_seconds({"": call}, rounds=3)[""], memory

    with tempfile.TemporaryDirectory(dir=BUILD) as folder, spawn(work, 2, "shoal") as results:
        (figures,) = results
    return figures
