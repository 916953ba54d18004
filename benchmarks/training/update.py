"""The time of the AdamW update alone."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist

import shoal.optim
from benchmarks.deepspeed_peer import start_deepspeed
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import gpt2
from benchmarks.training.timing import median_seconds
from benchmarks.training.trainers import ADAMW
from shoal.launch._spawn import spawn

# It reads the weight, the gradient and two moments, and writes all but the gradient.
_BYTES_A_PARAMETER = 28
_MOST_OVER_BANDWIDTH = 1.25

_LAYOUTS = {
    "one process, one thread": (1, 1),
    "one process, two threads": (1, 2),
    "two ranks, sharded": (2, 1),
}
_PEERS = ["torch fused", "CPUAdam"]

_INTRODUCTION = f"""## The update alone

AdamW on the parameters of GPT-2 124M in float32; median milliseconds. The contenders alternate, and
their weights agree. On two ranks each peer updates half of every parameter and sends nothing. The
bandwidth is the better of torch's in-place `mul_` and `add_` on the same threads, and "bytes" is
the time for {_BYTES_A_PARAMETER} bytes a parameter at that rate.
"""


def run(plan: Plan, targets: Targets) -> None:
    options = plan.training
    with torch.device("meta"):
        counts = [parameter.numel() for parameter in gpt2(1, 1, options.shrink)().parameters()]

    rows = []
    for layout, (ranks, threads) in _LAYOUTS.items():
        work = partial(_measure, counts, threads, "zero2" in options.peers, 3 * options.rounds)
        with spawn(work, ranks, "shoal") as results:
            (times,) = results
        ours, size = times["Shoal"], 4 * sum(counts)
        bandwidth = max(2 * size / times["mul_"], 3 * size / times["add_"])
        times["bytes"] = _BYTES_A_PARAMETER * sum(counts) / bandwidth
        columns = (times.get(name) for name in ["Shoal", *_PEERS, "bytes"])
        figures = (f"{1000 * seconds:.1f}" if seconds else "" for seconds in columns)
        rows.append([layout, *figures, f"{bandwidth / 1e9:.1f}"])

        for peer in filter(times.__contains__, _PEERS):
            ratio = times[peer] / ours
            targets.add(f"the update over {peer}, {layout}", "1x", f"{ratio:.2f}x", ratio >= 1)
        ratio, most = ours / times["bytes"], _MOST_OVER_BANDWIDTH
        what = f"the update against its bytes, {layout}"
        targets.add(what, f"at most {most}x", f"{ratio:.2f}x", ratio <= most)
    print(_INTRODUCTION)
    print_table(["", "Shoal", *_PEERS, "bytes", "GB/s"], rows)


def _measure(
    counts: list[int], threads: int, with_deepspeed: bool, rounds: int
) -> Iterator[dict[str, float]]:
    ranks = dist.get_world_size()
    makers: dict[str, Callable[..., torch.optim.Optimizer]] = {
        "Shoal": shoal.optim.AdamW,
        "torch fused": partial(torch.optim.AdamW, fused=True),
    }
    if with_deepspeed:
        makers["CPUAdam"] = start_deepspeed().ops.adam.DeepSpeedCPUAdam
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    values = torch.randn(max(counts) + 1)

    calls: dict[str, Callable[[], object]] = {}
    weights = {}
    for name, make in makers.items():
        own_counts = counts if name == "Shoal" else [count // ranks for count in counts]
        weights[name] = [values[:count].clone() for count in own_counts]
        for weight in weights[name]:
            weight.requires_grad_().grad = values[1 : len(weight) + 1].clone()
        # A step leaves the gradients as they are, so the first is the only one to reduce them.
        calls[name] = make(weights[name], **ADAMW).step
    first, second = torch.ones(2, sum(counts) // ranks)
    calls |= {"mul_": partial(first.mul_, -1), "add_": partial(first.add_, second)}

    median_seconds(calls, rounds=1)
    times = median_seconds(calls, rounds)
    for name in makers:
        for ours, theirs in zip(weights["Shoal"], weights[name], strict=True):
            sample = slice(0, len(theirs), 61)
            torch.testing.assert_close(ours[sample], theirs[sample])
    yield times
