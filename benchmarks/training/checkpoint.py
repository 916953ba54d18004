"""Saving and loading against torch.distributed.checkpoint and the disk."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shoal
from benchmarks.collectives.memory import kernel_mebibytes
from benchmarks.plan import BUILD, Plan
from benchmarks.report import Targets, print_table
from benchmarks.training.models import Recipe, gpt2, small_tensors
from benchmarks.training.timing import median_seconds
from shoal.launch._spawn import spawn

_MIB = 2**20
_RANKS = 2
_SPEED_UP = 2
# A time this close to the disk's own counts as its speed.
_DISK_MARGIN = 1.15
_BLOCK_BYTES = 4 * _MIB

_SAVE, _COLD_LOAD, _WARM_LOAD = "save", "load from the disk", "load from the page cache"
_CONTENDERS = ["shoal", "dcp", "disk"]

_INTRODUCTION = """## Checkpoints

Weights and AdamW state on two ranks; seconds, the median of runs in turns. DCP is
`torch.distributed.checkpoint` on FSDP2's shards, given a ready state dict. "Disk" is the ranks
writing or reading as many bytes in one plain file each. Every save replaces the one before and ends
with fsync. Only Shoal's is atomic, and only Shoal verifies checksums. "Extra" is the most that a
rank's resident memory rose, mapped files included, in MiB.
"""


class _Figures(NamedTuple):
    operation: str
    seconds: dict[str, float]
    extra_mib: dict[str, float]


def run(plan: Plan, targets: Targets) -> None:
    shrink, rounds = plan.training.shrink, plan.training.rounds
    recipes = {"GPT-2 124M": gpt2(1, 4, shrink), "2,000 small tensors": small_tensors(shrink)}
    rows = []
    for model, recipe in recipes.items():
        # The system's temporary folder may be in memory.
        with (
            tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BUILD) as folder,
            spawn(partial(_measure, recipe, Path(folder), rounds), _RANKS, "shoal") as results,
        ):
            for operation, seconds, extra in results:
                over_dcp, over_disk = (seconds[peer] / seconds["shoal"] for peer in ("dcp", "disk"))
                times = [f"{seconds[name]:.3f}" for name in _CONTENDERS]
                memory = [f"{extra[name]:,.0f}" for name in ("shoal", "dcp")]
                rows.append([model, operation, *times, f"{over_dcp:.2f}x", *memory])
                targets.add(
                    f"{operation}, {model}",
                    f"{_SPEED_UP}x DCP or the disk's speed",
                    f"{over_dcp:.2f}x DCP, {over_disk:.2f}x the disk",
                    over_dcp >= _SPEED_UP or over_disk * _DISK_MARGIN >= 1,
                )
    print(_INTRODUCTION)
    heads = ["model", "", "Shoal", "DCP", "disk", "over DCP", "Shoal's extra", "DCP's extra"]
    print_table(heads, rows, text_columns=2)


def _measure(recipe: Recipe, folder: Path, rounds: int) -> Iterator[_Figures]:
    model = recipe()
    optimizer = shoal.optim.AdamW(model.parameters())
    model(0).backward()
    optimizer.step()
    state = _fsdp2_state(recipe)
    plain = folder / "disk" / str(dist.get_rank())
    plain.parent.mkdir(exist_ok=True)
    size = 3 * sum(parameter.nbytes for parameter in model.parameters()) // _RANKS
    block = memoryview(bytearray(os.urandom(_BLOCK_BYTES)))

    saves: dict[str, Callable[[], object]] = {
        "shoal": partial(shoal.save_checkpoint, folder / "shoal", model, optimizer),
        "dcp": partial(dcp.save, state, checkpoint_id=folder / "dcp"),
        "disk": partial(_write_plain, plain, size, block),
    }
    loads: dict[str, Callable[[], object]] = {
        "shoal": partial(shoal.load_checkpoint, folder / "shoal", model, optimizer),
        "dcp": partial(dcp.load, state, checkpoint_id=folder / "dcp"),
        "disk": partial(_read_plain, plain, block),
    }

    def evict(name: str) -> None:
        dist.barrier()
        for path in filter(Path.is_file, (folder / name).rglob("*")):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    extra = {name: extra_mebibytes(call) for name, call in saves.items()}
    yield _Figures(_SAVE, median_seconds(saves, rounds), extra)
    extra = {name: extra_mebibytes(call) for name, call in loads.items()}
    yield _Figures(_WARM_LOAD, median_seconds(loads, rounds), extra)
    yield _Figures(_COLD_LOAD, median_seconds(loads, rounds, evict), extra)


def _fsdp2_state(recipe: Recipe) -> dict[str, Any]:
    model, mesh = recipe(), init_device_mesh("cpu", (_RANKS,))
    for module in [*model.blocks(), model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(0).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {
        name: {"weight": p.detach(), **optimizer.state[p]} for name, p in model.named_parameters()
    }


def _write_plain(path: Path, size: int, block: memoryview) -> None:
    with path.open("wb") as file:
        for start in range(0, size, len(block)):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def _read_plain(path: Path, block: memoryview) -> None:
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def extra_mebibytes(call: Callable[[], object]) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
    before = kernel_mebibytes("/proc/self/status", "VmRSS")
    call()
    extra = torch.tensor(kernel_mebibytes("/proc/self/status", "VmHWM") - before)
    dist.all_reduce(extra, dist.ReduceOp.MAX)
    return extra.item()
