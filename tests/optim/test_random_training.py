"""Random models under random sequences of calls. A failure prints the seed and the calls."""

import contextlib
import math
import random

import torch
from routes import EVERY_SIZE, on
from torch import nn
from twins import LARGE, Twins, bag_loss

SEEDS = 6
CALLS = 40


class Run:
    """Every rank draws the same numbers."""

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        counts = [0, 1, 7, 8, 9, 63, 513, 5000]
        shapes = [draw.choice(counts) for _ in range(draw.randint(1, 9))]
        if draw.random() < 0.3:
            shapes.insert(draw.randrange(len(shapes)), LARGE + draw.randint(-1, 9))
        trainable = [draw.random() < 0.8 for _ in shapes]
        group_of = [draw.randrange(2) for _ in shapes]
        rates = [draw.uniform(0, 0.1) for _ in range(2)]

        def make():
            values = (torch.randn(shape).double() for shape in shapes)
            return nn.ParameterList(map(nn.Parameter, values, trainable))

        def groups(model):
            return [
                {"params": [p for p, g in zip(model, group_of, strict=True) if g == n], "lr": rate}
                for n, rate in enumerate(rates)
            ]

        kind = draw.choice(["SGD", "Adam", "AdamW"])
        if kind == "SGD":
            options = {"momentum": draw.choice([0, 0.9]), "dampening": draw.choice([0, 0.3])}
        else:
            options = {"eps": 0.01, "amsgrad": draw.random() < 0.5}
        options |= {"weight_decay": draw.choice([0, 0.1]), "max_grad_norm": draw.choice([None, 3])}
        self.twins = Twins(make, bag_loss, kind, groups, **options)

    def some(self):
        count = len(self.twins.model)
        return self.random.sample(range(count), self.random.randint(0, count))

    def backward(self):
        # All ranks make the call, as they must if the gradient is to be changed before the step.
        trainable = [i for i, p in enumerate(self.twins.model) if p.requires_grad]
        if not trainable:
            return
        used = [[*self.some(), self.random.choice(trainable)] for _ in range(self.twins.size)]
        deferring = self.random.random() < 0.3
        with self.twins.optimizer.no_sync() if deferring else contextlib.nullcontext():
            self.twins.backward(lambda model, rank, turn: bag_loss(model, rank, turn, used[rank]))

    def zero_grad(self):
        self.twins.zero_grad(set_to_none=self.random.random() < 0.5)

    def clip(self):
        limit, foreach = self.random.choice([0.5, 1e6]), self.random.random() < 0.5
        has_empty = any(parameter.numel() == 0 for parameter in self.twins.model)
        order = 2 if has_empty else self.random.choice([2, math.inf])
        norms = [
            float(nn.utils.clip_grad_norm_(model.parameters(), limit, order, foreach=foreach))
            for model in self.twins.models
        ]
        self.twins.assert_close(*norms)

    def edit_gradients(self):
        for index in self.some():
            factor = self.random.choice([None, 0, -0.5, 2])
            for parameter in (model[index] for model in self.twins.models):
                if factor is None:
                    parameter.grad = None
                elif parameter.grad is not None:
                    parameter.grad.mul_(factor)

    def edit_weights(self):
        for index in self.some():
            stride = self.random.choice([1, 3, 1000])
            for model in self.twins.models:
                model[index].data[::stride] *= 0.5

    def freeze_or_thaw(self):
        for index in self.some()[:2]:
            for model in self.twins.models:
                model[index].requires_grad_(not model[index].requires_grad)

    def step(self):
        self.twins.step()

    def draw_call(self):
        changes = [self.clip, self.edit_gradients, self.edit_weights, self.freeze_or_thaw]
        return self.random.choice([self.backward, self.step] * 3 + [self.zero_grad] * 2 + changes)


@on(*EVERY_SIZE)
def test_random_training(rank, size):
    for seed in range(size * SEEDS, (size + 1) * SEEDS):
        run = Run(seed)
        calls = []
        try:
            for _ in range(CALLS):
                calls.append(run.draw_call())
                calls[-1]()
            run.step()
        except Exception as error:
            names = " ".join(call.__name__ for call in calls)
            raise AssertionError(f"seed {seed}, after: {names}") from error
