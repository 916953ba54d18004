"""A training script as DeepSpeed's users write it, and what one process would make of it."""

import copy
import logging
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

MICRO_BATCH = 2
_VOCABULARY = 23


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 9),
            nn.Linear(9, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """With tied weights, a frozen one, a buffer, and sizes that no rank count divides."""

    def __init__(self, seed=0, width=11):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(_VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, _VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[0].down.bias.requires_grad_(False)
        self.register_buffer("temperature", torch.tensor(3.0))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x).float() / self.temperature
        return nn.functional.cross_entropy(logits.transpose(1, 2), (3 * tokens + 1) % _VOCABULARY)


def batch(turn, rank):
    generator = torch.Generator().manual_seed(100 * turn + rank)
    return torch.randint(_VOCABULARY, (MICRO_BATCH, 5), generator=generator)


def config_for(stage, accumulation=2, **keys):
    return {
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0.5,
        "optimizer": {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "zero_optimization": {"stage": stage},
        **keys,
    }


def train(engine, steps):
    """Returns this rank's losses."""
    losses = []
    for _ in range(steps * engine.gradient_accumulation_steps()):
        loss = engine(batch(engine.micro_steps, engine.global_rank))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def train_alone(model, optimizer, steps, accumulation=2, max_norm=0.5, scheduler=None, loss=None):
    """Plain torch, on every rank's batches. Returns the last gradient's norm."""
    loss = loss or (lambda model, turn, rank: model(batch(turn, rank)))
    size = dist.get_world_size()
    for step in range(steps):
        for turn in range(step * accumulation, (step + 1) * accumulation):
            for rank in range(size):
                (loss(model, turn, rank) / (accumulation * size)).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return norm.item()


def adamw(model):
    """What `config_for` describes."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def weights(model):
    state = model.state_dict().items()
    return copy.deepcopy({k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state})


def assert_close(model, reference, tolerance=2e-5):
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)


def is_split(model):
    return any(isinstance(value, DTensor) for value in model.state_dict().values())


@contextmanager
def notices():
    """Gives a list of what Shoal logs in the block."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("shoal").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("shoal").removeHandler(handler)
