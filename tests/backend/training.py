"""A small model, and the run on one process that every parallel run must follow."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

STEPS = 5
ROWS = 12


def make_model(seed=0):
    # No width divides by 2 or 3, so shards are uneven.
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, 131), nn.Tanh(), nn.Linear(131, 131), nn.Tanh(), nn.Linear(131, 5)
    )


def make_optimizer(model):
    # Unlike Adam's, these updates show a gradient of the wrong scale.
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 7, generator=generator), torch.randn(ROWS, 5, generator=generator)


def train_step(model, optimizer, step, rank=0, size=1, loss_scale=1):
    inputs, targets = (x.chunk(size)[rank] for x in batch(step))
    optimizer.zero_grad()
    (loss_scale * nn.functional.mse_loss(model(inputs), targets)).backward()
    optimizer.step()


def weights_of(model):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


def assert_follows_one_process(model, rank, size, loss_scale=1, **tolerance):
    """Trains `model` on this rank's part of each batch, comparing all weights after each step."""
    reference = make_model()
    optimizer, reference_optimizer = make_optimizer(model), make_optimizer(reference)
    for step in range(STEPS):
        train_step(model, optimizer, step, rank, size, loss_scale)
        train_step(reference, reference_optimizer, step)
        torch.testing.assert_close(weights_of(model), weights_of(reference), **tolerance)
