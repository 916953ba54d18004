"""A model under shoal.optim, beside a copy that torch.optim trains on every rank's data."""

import math
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shoal

# Parameters of this many elements are not packed with others.
LARGE = 256 * 1024

# Unlike Adam's, these updates show a gradient of the wrong scale.
MOMENTUM = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}

_OWN_OPTIONS = ("max_grad_norm", "sync_model", "process_group", "loss_scale", "max_skipped_steps")
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5}


def noise(shape, *key, dtype=torch.float64):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randn(shape, generator=generator).to(dtype)


def network():
    return nn.Sequential(
        nn.Linear(7, 33), nn.Tanh(), nn.Linear(33, 19), nn.Tanh(), nn.Linear(19, 5)
    ).double()


def network_loss(model, rank, turn):
    dtype = next(model.parameters()).dtype
    return (model(noise((4, 7), rank, turn, dtype=dtype)) - 1).square().mean()


def bag(*shapes, dtype=torch.float64):
    """Makes a model that is only parameters."""
    return lambda: nn.ParameterList(torch.randn(shape).to(dtype) for shape in shapes)


def bag_loss(model, rank, turn, used=None):
    """Of the parameters numbered in `used`, whose gradients arrive in the reverse of that order."""
    used = range(len(model)) if used is None else used
    terms = [
        ((model[i] - noise(model[i].shape, rank, turn, i, dtype=model[i].dtype)).square()).sum() / 2
        for i in used
        if model[i].requires_grad
    ]
    return sum(terms) if terms else None


def weights_of(model):
    return {
        name: (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone()
        for name, p in model.named_parameters()
    }


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Twins:
    """`loss(model, rank, turn)` is a rank's loss, or None if it makes no backward call.

    Each rank builds different weights, unless `prepare` is to change the model first. `groups`
    gives what the optimizers take from a model. With no `kind`, they are SGD with momentum.
    """

    def __init__(
        self,
        make=network,
        loss=network_loss,
        kind=None,
        groups=nn.Module.parameters,
        prepare=None,
        **options,
    ):
        if kind is None:
            kind, options = "SGD", MOMENTUM | options
        group = options.get("process_group")
        self.rank = dist.get_rank(group) if dist.is_initialized() else 0
        self.size = dist.get_world_size(group) if dist.is_initialized() else 1
        self.loss = loss
        self.turn = 0

        torch.manual_seed(0)
        self.reference = make()
        torch.manual_seed(0 if prepare else self.rank)
        self.model = make()
        if prepare:
            prepare(self.model)
        self.optimizer = getattr(shoal.optim, kind)(groups(self.model), **options)
        torch_options = {k: v for k, v in options.items() if k not in _OWN_OPTIONS}
        self.torch_optimizer = getattr(torch.optim, kind)(groups(self.reference), **torch_options)

    @property
    def models(self):
        return self.model, self.reference

    @property
    def optimizers(self):
        return self.optimizer, self.torch_optimizer

    @property
    def pairs(self):
        return zip(self.models, self.optimizers, strict=True)

    def zero_grad(self, **options):
        for optimizer in self.optimizers:
            optimizer.zero_grad(**options)

    def backward(self, loss=None, run=torch.Tensor.backward):
        loss = loss or self.loss
        self.turn += 1
        for rank in range(self.size):
            if (value := loss(self.reference, rank, self.turn)) is not None:
                (value / self.size).backward()
        if (value := loss(self.model, self.rank, self.turn)) is not None:
            run(value)

    def clip(self, limit, **options):
        norms = [nn.utils.clip_grad_norm_(m.parameters(), limit, **options) for m in self.models]
        self.assert_close(*norms)

    def step(self):
        self.optimizer.step()
        groups = self.torch_optimizer.param_groups
        kept = {p: p.grad for group in groups for p in group["params"] if p.grad is not None}
        norm = math.sqrt(sum(g.to_dense().double().square().sum().item() for g in kept.values()))
        self.assert_close(self.optimizer.grad_norm, norm)
        # max_grad_norm changes the update, and leaves the gradient as it is.
        factor = min(1, (self.optimizer.max_grad_norm or math.inf) / (norm + 1e-6))
        for parameter, gradient in kept.items():
            parameter.grad = gradient.to_dense() * factor
        self.torch_optimizer.step()
        for parameter, gradient in kept.items():
            parameter.grad = gradient
        self.check()

    def train(self, steps=3, **options):
        for _ in range(steps):
            self.zero_grad()
            self.backward(**options)
            self.step()
        return self

    def check(self):
        self.assert_close(*map(weights_of, self.models))

    def assert_close(self, actual, expected):
        tolerance = max(_TOLERANCES[p.dtype] for p in self.reference.parameters())
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
