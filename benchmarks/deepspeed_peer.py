"""Starts DeepSpeed, and makes its shared-memory all-reduce a contender."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.plan import BUILD
from shoal.bench.measure import Contender
from shoal.bench.workload import Call, Workload


def start_deepspeed() -> Any:
    """Gives the module. Collective. The first call on a machine compiles DeepSpeed's kernel."""
    # DeepSpeed opens no socket here: the address and the port only name its files in /dev/shm.
    job = f"shoal-bench-{os.getppid()}"
    os.environ.update(
        DS_ACCELERATOR="cpu",
        LOCAL_RANK=str(dist.get_rank()),
        LOCAL_SIZE=str(dist.get_world_size()),
        MASTER_ADDR=job,
        MASTER_PORT="0",
        TORCH_EXTENSIONS_DIR=str(BUILD / "peers" / "deepspeed"),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # For ninja.
    )
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # It logs to where the tables go.
    import deepspeed

    deepspeed.init_distributed("gloo")
    dist.barrier()
    for file in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_{job}_*"):
        with contextlib.suppress(FileNotFoundError):
            file.unlink()
    return deepspeed


def deepspeed_contender() -> Contender:
    """Collective."""
    deepspeed = start_deepspeed()

    def uses_shared_memory(dtype: torch.dtype) -> bool:
        """DeepSpeed falls back on torch.distributed silently, so try it with that turned off."""
        ones = torch.ones(64, dtype=dtype)
        with mock.patch.object(dist, "all_reduce"):
            deepspeed.comm.inference_all_reduce(ones)
        return bool((ones == dist.get_world_size()).all())

    def prepare(workload: Workload) -> Call | None:
        if workload.cell.collective != "all_reduce":
            return None
        if not uses_shared_memory(workload.output.dtype):
            return None
        return partial(deepspeed.comm.inference_all_reduce, workload.output)

    return Contender("deepspeed", prepare)
