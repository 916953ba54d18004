"""Ordinary DistributedDataParallel training. Nothing here is particular to Shoal."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from shoal.demo.model import CONTEXT, Gpt

_BATCH = 12
_LEARNING_RATE = 5e-3


def train(model: Gpt, text: bytes, steps: int) -> Iterator[float]:
    """Yields each step's loss, averaged over the ranks."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    sampler = torch.Generator().manual_seed(dist.get_rank())
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), fused=True)

    for step in range(steps):
        warm_up, cool_down = (step + 1) / (0.05 * steps), (steps - step) / (0.4 * steps)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(warm_up, 1, cool_down)

        batch = windows[torch.randint(len(windows), (_BATCH,), generator=sampler)].long()
        logits = parallel(batch[:, :-1])
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        mean = loss.detach()
        dist.all_reduce(mean, dist.ReduceOp.AVG)
        yield mean.item()
