"""Data-parallel training that can resume. The optimizer averages the gradients: there is no DDP."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional

import shoal
import shoal.checkpoint
from shoal.demo.model import CONTEXT, Gpt

_BATCH = 12
_LEARNING_RATE = 5e-3
_STEPS_BETWEEN_SAVES = 50


class Resumed(NamedTuple):
    step: int


class Step(NamedTuple):
    number: int
    loss: float  # The mean over the ranks.


def train(model: Gpt, text: bytes, steps: int, checkpoint: Path | None) -> Iterator[Resumed | Step]:
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    optimizer = shoal.optim.AdamW(model.parameters(), betas=(0.9, 0.99))
    torch.manual_seed(dist.get_rank())  # It draws the batches, and checkpoints restore it.

    done = 0
    if checkpoint and shoal.checkpoint.exists(checkpoint):
        done = shoal.load_checkpoint(checkpoint, model, optimizer)["step"]
        yield Resumed(done)

    for step in range(done + 1, steps + 1):
        warm_up, cool_down = step / (0.05 * steps), (steps - step + 1) / (0.4 * steps)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warm_up, 1, cool_down)

        batch = windows[torch.randint(len(windows), (_BATCH,))].long()
        logits = model(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if checkpoint and (step % _STEPS_BETWEEN_SAVES == 0 or step == steps):
            shoal.save_checkpoint(checkpoint, model, optimizer, state={"step": step})

        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        yield Step(step, mean.item())
