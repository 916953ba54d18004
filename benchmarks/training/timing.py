"""Times calls that every rank makes."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
import torch.distributed as dist

Key = TypeVar("Key")


def median_seconds(
    calls: Mapping[Key, Callable[[], object]],
    rounds: int,
    prepare: Callable[[Key], None] = lambda _: None,
) -> dict[Key, float]:
    """The calls take turns, so that all meet the same noise. The slowest rank's time counts."""
    seconds = torch.zeros(len(calls), rounds, dtype=torch.float64)
    for turn in range(rounds):
        for row, (key, call) in enumerate(calls.items()):
            prepare(key)
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds[row, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(calls, map(statistics.median, seconds.tolist()), strict=True))
