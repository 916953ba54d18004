"""Edits of weights at stage 3, wherever they come and however they are made."""

import copy
import io

import pytest
import torch
from deepspeed_script import Model, assert_close, batch, config_for, is_split, train, train_alone
from ranks import on_ranks, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal


def ramp(weight):
    return torch.arange(weight.numel()).reshape(weight.shape).sin()


def assign_rows(weight):
    weight[2] = 0.5
    weight[-3:, 1] *= 2


def through_two_views(weight):
    first, last = weight[0], weight.data[-1]
    first.zero_()
    last.data.add_(first + 1)


EDITS = [
    lambda weight: weight.mul_(0.5),
    lambda weight: weight.data.add_(ramp(weight)),
    lambda weight: weight.copy_(ramp(weight)),
    lambda weight: weight.detach().sub_(torch.arange(11.0) / 9),
    lambda weight: nn.init.constant_(weight, 0.1),
    lambda weight: nn.init.constant_(weight.narrow(0, 5, 2), 0.3),
    assign_rows,
    through_two_views,
]
# On one node these take a weight out of the memory that the ranks share, and the step refuses that.
ASSIGNMENTS = [
    lambda weight: setattr(weight, "data", weight.data * 0.5),
    lambda weight: setattr(weight, "data", ramp(weight)),
]


def run_edits(rank, size):
    reference, model = Model(), Model(rank)
    first = model.head.weight
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    config = config_for(3, 1, optimizer={"type": "SGD", "params": {"lr": 0.1}})
    engine = shoal.initialize(model=model, config=config)[0]
    before = model.head.weight

    def check():
        assert engine(batch(0, 0)).item() == pytest.approx(reference(batch(0, 0)).item(), rel=1e-4)
        engine.micro_steps = 0
        train(engine, 1)
        train_alone(reference, optimizer, 1, accumulation=1)
        assert_close(model, reference)

    for has_graph in (False, True):
        for edit in EDITS + ASSIGNMENTS * is_split(model):
            for take in (lambda: first, lambda: before, lambda: model.embedding.weight):
                with torch.set_grad_enabled(has_graph):
                    engine(batch(0, rank))
                with torch.no_grad():
                    edit(take())
                    edit(reference.head.weight)
                check()
        for is_whole in (False, True):
            saved = Model(5).state_dict() if is_whole else copy.deepcopy(model.state_dict())
            expected = copy.deepcopy(saved if is_whole else reference.state_dict())
            check()
            with torch.set_grad_enabled(has_graph):
                engine(batch(0, rank))
            model.load_state_dict(saved)
            reference.load_state_dict(expected)
            check()


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1]], ids=str)
def test_an_edit_after_an_evaluation_lasts(nodes):
    run_ranks(run_edits, 2, nodes=nodes)


@on_ranks(2, nodes=[0, 1])
def test_edits_that_cannot_last_are_refused(rank, size):
    engine = shoal.initialize(model=Model(), config=config_for(3))[0]
    weight = engine.head.weight
    with pytest.raises(RuntimeError, match=r"cannot become torch\.float32\[2\]"):
        weight.data = torch.ones(2)
    row = weight.data[0]
    train(engine, 1)
    with pytest.raises(RuntimeError, match="has changed since"):
        row.zero_()


@on_ranks(2, nodes=[0, 1])
def test_a_ranks_shards_go_through_torch_save(rank, size):
    engine = shoal.initialize(model=Model(), config=config_for(3))[0]
    file = io.BytesIO()
    torch.save(engine.module.state_dict(), file)
    train(engine, 1)
    engine.module.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(engine.module, Model(), 0)


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: nn.Linear.forward(self, x).tanh(), x, use_reentrant=False).sum()


@on_ranks(2, nodes=[0, 1])
def test_weights_outside_all_blocks_are_whole_when_backward_recomputes(rank, size):
    torch.manual_seed(0)
    reference = Recomputed(3, 3)
    engine = shoal.initialize(model=copy.deepcopy(reference), config=config_for(3, 1))[0]
    engine.backward(engine(torch.ones(3)) + engine(torch.zeros(3)))
    (reference(torch.ones(3)) + reference(torch.zeros(3))).backward()
    torch.testing.assert_close(engine.weight.grad.full_tensor(), reference.weight.grad)
