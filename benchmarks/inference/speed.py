"""Tokens per second, and the targets on them."""

import importlib
import math
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.inference import llama_cpp_peer, models
from benchmarks.inference.contenders import BY_PRECISION, LAYOUTS, Contender
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.timing import median_seconds
from shoal.launch._spawn import spawn

# Sequences, the tokens of each prompt, and new tokens.
Workload = tuple[int, int, int]

_WORKLOADS = {
    "decode": (1, 8, 17),
    "batch": (8, 2, 7),
    "prompt": (1, 512, 1),
    "context": (1, 4096, 33),
}
_HEADS = {"decode": "batch 1", "batch": "batch 8", "prompt": "prompt", "context": "after 4,096"}
_LONG_CONTEXT_WEIGHTS = ("bfloat16", "int8")
_PROBE_BYTES = 2**30

# Tokens per second, by contender and workload.
Rates = dict[Contender, dict[str, float]]

_INTRODUCTION = """## Generation

Greedy, on two cores, in tokens per second from the median time of a token. The prompt has 512
tokens. Contenders of one precision and layout take turns, and their logits agree. "GB/s" is the
weights' bytes times the rate at batch 1. The memory bandwidth is the best of those figures and of
torch's `sum` and `dot` on 1 GiB of huge pages.
"""


def run(plan: Plan, targets: Targets) -> None:
    options = plan.inference
    print(_INTRODUCTION)
    # Once here, and not in each of the forked ranks.
    importlib.import_module("transformers.models.llama.modeling_llama")
    for model in ["tiny"] if plan.training.shrink else options.models:
        rates: Rates = {}
        with spawn(partial(prepare, model), 1, "shoal") as results:
            (bandwidth,) = results
        print(f"torch reads {bandwidth / 1e9:.1f} GB/s", file=sys.stderr)
        for precision in options.precisions:
            for ranks in LAYOUTS:
                chosen = [it for it in BY_PRECISION[precision] if it.ranks == ranks]
                workloads = {name: _WORKLOADS[name] for name in options.workloads}
                rates |= measure(model, chosen, workloads, plan.training.rounds)
        weights = sum(map(math.prod, models.shapes_of(model).values()))
        streams = {it: weights * it.bytes_a_weight * rates[it].get("decode", 0) for it in rates}
        bandwidth = max(bandwidth, *streams.values())
        _print(model, rates, streams, bandwidth)
        for contender in rates:
            if contender.runtime == "Shoal":
                _judge(model, contender, rates, streams[contender] / bandwidth, targets)
                _judge_context(model, contender, rates[contender], bandwidth, targets)


def measure(
    model: str, contenders: list[Contender], workloads: dict[str, Workload], rounds: int
) -> Rates:
    """The contenders all have the same number of ranks."""
    work = partial(_measure, model, contenders, workloads, rounds)
    with spawn(work, contenders[0].ranks, "shoal", _take_two_cores) as results:
        return dict(results)


def _take_two_cores(_rank: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def prepare(model: str) -> Iterator[float]:
    """Writes the files, and gives the memory bandwidth."""
    models.write(model)
    for kind in ("F16", "Q8_0"):
        llama_cpp_peer.write(model, kind)
    torch.set_num_threads(2)
    values = torch.from_numpy(np.ones(_PROBE_BYTES // 4, np.float32))
    calls = {"sum": lambda: values.sum(), "dot": lambda: torch.dot(*values.chunk(2))}
    yield _PROBE_BYTES / min(median_seconds(calls, 9).values())


def _measure(
    model: str, contenders: list[Contender], workloads: dict[str, Workload], rounds: int
) -> Iterator[tuple[Contender, dict[str, float]]]:
    started = {contender: contender.start(model) for contender in contenders}
    torch.set_num_threads(2 // dist.get_world_size())
    generator = torch.Generator().manual_seed(0)
    prompts = partial(torch.randint, models.config_of(model)["vocab_size"], generator=generator)
    ids = prompts((2, 8))
    logits = {contender: it.logits(ids).flatten() for contender, it in started.items()}
    for contender, values in logits.items():
        if not torch.cosine_similarity(values, logits[contenders[0]], 0) > 0.9:
            raise RuntimeError(f"{contender} and {contenders[0]} disagree")

    seconds: dict[Contender, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for workload, (sequences, length, tokens) in workloads.items():
        ids = prompts((sequences, length))
        for _ in range(1 if workload == "context" else rounds):
            for contender, it in started.items():
                if workload == "context" and not _runs_long_context(contender):
                    continue
                dist.barrier()
                first, *later = (end - start for start, end in pairwise(it.generate(ids, tokens)))
                seconds[contender][workload] += [gap / sequences for gap in later] or [
                    first / length
                ]
    for contender in contenders:
        yield contender, {key: 1 / statistics.median(it) for key, it in seconds[contender].items()}


def _runs_long_context(contender: Contender) -> bool:
    return contender.runtime == "Shoal" and contender.weights in _LONG_CONTEXT_WEIGHTS


def _print(model: str, rates: Rates, streams: dict[Contender, float], bandwidth: float) -> None:
    measured = [key for key in _HEADS if any(key in it for it in rates.values())]
    rows = [
        [
            *(it.runtime, it.weights, LAYOUTS[it.ranks]),
            *(f"{rates[it][key]:,.1f}" if key in rates[it] else "" for key in measured),
            f"{streams[it] / 1e9:.1f}" if streams[it] else "",
        ]
        for group in BY_PRECISION.values()
        for it in group
        if it in rates
    ]
    print(f"### {model}, with a memory bandwidth of {bandwidth / 1e9:.1f} GB/s\n")
    print_table(
        ["runtime", "weights", "layout", *map(_HEADS.__getitem__, measured), "GB/s"], rows, 3
    )


def _judge(model: str, ours: Contender, rates: Rates, share: float, targets: Targets) -> None:
    what = f"{model}, {ours.weights}, {LAYOUTS[ours.ranks]}"
    peers = [it for it in rates if it.runtime != "Shoal"]
    equals = [it for it in peers if it.bytes_a_weight == ours.bytes_a_weight]

    def ratio(workload: str, others: list[Contender]) -> float:
        return rates[ours][workload] / max(rates[it][workload] for it in others)

    def at_least(bound: float, workload: str, others: list[Contender], whom: str) -> None:
        if workload in rates[ours] and others:
            found = ratio(workload, others)
            label = f"{what}: {_HEADS[workload]} over {whom}"
            targets.add(label, f"{bound}x", f"{found:.2f}x", found >= bound)

    if bound := {"float32": 1.5, "bfloat16": 2, "int8": 4}.get(ours.weights):
        rivals = [it for it in (peers if bound == 4 else equals) if it.runtime != "llama.cpp"]
        at_least(bound, "decode", rivals, "Transformers and DeepSpeed")
    if share and ours.weights == "float8":
        targets.add(f"{what}: share of the bandwidth", "50%", f"{share:.0%}", share >= 0.5)
    elif share and (llama := [it for it in equals if it.runtime == "llama.cpp"]):
        found = ratio("decode", llama)
        label = f"{what}: batch 1 over llama.cpp, or share of the bandwidth"
        targets.add(
            label, "1.1x or 85%", f"{found:.2f}x, {share:.0%}", found >= 1.1 or share >= 0.85
        )
    as_precise = [it for it in peers if it.bytes_a_weight >= ours.bytes_a_weight]
    for workload in ("batch", "prompt"):
        at_least(1, workload, as_precise, "the best peer with as many bits or more")


def _judge_context(
    model: str, ours: Contender, rates: dict[str, float], bandwidth: float, targets: Targets
) -> None:
    if not {"decode", "context"} <= rates.keys():
        return
    config = models.config_of(model)
    values = config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    # Keys and values of two bytes each, at the rate at which a model's weights may be read.
    allowed = 4 * values * _WORKLOADS["context"][1] / (0.85 * bandwidth)
    added = 1 / rates["context"] - 1 / rates["decode"]
    what = f"{model}, {ours.weights}, {LAYOUTS[ours.ranks]}: time added by 4,096 tokens"
    target = f"{1000 * allowed:.1f} ms, the cache at 85% of the bandwidth"
    targets.add(what, target, f"{1000 * added:.1f} ms", added <= allowed)
