"""What training takes from a node's memory."""

import gc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.collectives.memory import kernel_mebibytes
from benchmarks.plan import Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import Recipe, gpt2
from benchmarks.training.trainers import TRAINERS, keep_freed_memory
from shoal.launch._spawn import spawn

_MIB = 2**20
_BYTES_A_PARAMETER = 16
_MIB_A_RANK = 64
_LARGEST_PARAMETERS_AT_PEAK = 3

# So few that activations do not count.
TOKENS = 4

_INTRODUCTION = f"""## Memory in training

GPT-2 124M in float32 with AdamW, {TOKENS} tokens a rank; MiB. "Held" is the sum of the ranks' Pss
after backward, less that before the model was built. "Peak" adds the most that each rank's resident
memory rose above that during a step, so it is an upper bound. "Kept" is with the freed memory that
`shoal.init()` keeps by default.
"""


class _Usage(NamedTuple):
    held: float
    peak: float


def run(plan: Plan, targets: Targets) -> None:
    recipe = gpt2(1, TOKENS, plan.training.shrink)
    with torch.device("meta"):
        counts = [parameter.numel() for parameter in recipe().parameters()]
    model_mib = _BYTES_A_PARAMETER * sum(counts) / _MIB
    transient_mib = _LARGEST_PARAMETERS_AT_PEAK * 4 * max(counts) / _MIB

    rows = []
    for ranks in plan.training.ranks:
        held = model_mib + ranks * _MIB_A_RANK
        bound = _Usage(held, held + ranks * transient_mib)
        ours, kept = _measure(recipe, "shoal", ranks, [False, True])
        usages = {"the bound": bound, "Shoal": ours, "Shoal, kept": kept}
        # DDP's gradients exist twice until they have been copied to its buckets.
        ddp_needs = ranks * (model_mib + transient_mib)
        has_room = ddp_needs < 0.9 * kernel_mebibytes("/proc/meminfo", "MemAvailable")
        if "ddp" in plan.training.peers and has_room:
            (usages["DDP"],) = _measure(recipe, "ddp", ranks, [False])
        for name, usage in usages.items():
            each = f"{usage.held * _MIB / sum(counts):.1f}"
            rows.append([str(ranks), name, f"{usage.held:,.0f}", f"{usage.peak:,.0f}", each])
        if "ddp" in plan.training.peers and not has_room:
            rows.append([str(ranks), f"DDP: needs about {ddp_needs:,.0f}; not run", "", "", ""])

        for moment, used, most in zip(["after backward", "at the peak"], ours, bound, strict=True):
            what = f"memory {moment} on {ranks} ranks"
            targets.add(what, f"at most {most:,.0f} MiB", f"{used:,.0f} MiB", used <= most)
    print(_INTRODUCTION)
    print_table(["ranks", "", "held", "peak", "bytes held a parameter"], rows, text_columns=2)


def _measure(recipe: Recipe, trainer: str, ranks: int, settings: list[bool]) -> list[_Usage]:
    backend = "shoal" if trainer == "shoal" else "gloo"
    with spawn(partial(_train, recipe, trainer, settings), ranks, backend) as results:
        return list(results)


def _train(recipe: Recipe, name: str, settings: list[bool]) -> Iterator[_Usage]:
    gc.freeze()  # A collection would copy the pages that the ranks share with their parent.
    before = node_total("smaps_rollup", "Pss")
    trainer = TRAINERS[name](recipe())
    trainer.step(0)
    for number, kept in enumerate(settings, 1):
        keep_freed_memory(kept)
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        trainer.backward(trainer.forward(number))
        held = node_total("smaps_rollup", "Pss") - before
        resident = node_total("status", "VmRSS")
        trainer.update()
        yield _Usage(held, held + node_total("status", "VmHWM") - resident)


def node_total(file: str, name: str) -> float:
    dist.barrier()
    total = torch.tensor(kernel_mebibytes(f"/proc/self/{file}", name))
    dist.all_reduce(total)
    return total.item()
