"""The ranks hold one model, as under DDP: also what the optimizer is not given."""

import contextlib
import functools
import gc
import multiprocessing

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, SHARDED, on
from torch import nn
from twins import LARGE, Twins, assert_same_bits, bag, bag_loss, weights_of

import shoal.optim


class Mixed(nn.Module):
    """It has a frozen layer, one for another optimizer, and buffers of each kind."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))
        self.outside = nn.Linear(4, 1)
        self.register_buffer("basis", torch.randn(4), persistent=False)
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        y = self.body(self.frozen(x * self.basis) - self.mean)
        if self.training:
            self.mean = 0.5 * self.mean + x.mean(0)
        return self.outside(y + self.mean).square().mean()


def train(rank, with_ddp, micro_batches, defers):
    torch.manual_seed(rank)
    model = Mixed().double()
    wrapped = nn.parallel.DistributedDataParallel(model) if with_ddp else model
    inside = (torch.optim if with_ddp else shoal.optim).AdamW(model.body.parameters(), lr=0.1)
    outside = torch.optim.SGD(model.outside.parameters(), lr=0.1)
    no_sync = (wrapped if with_ddp else inside).no_sync
    for _ in range(3):
        for left in reversed(range(micro_batches)):
            with no_sync() if defers and left else contextlib.nullcontext():
                wrapped(torch.randn(5, 4).double()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in (outside, inside):
            optimizer.step()
        model.zero_grad()
    model.eval()
    return wrapped(torch.ones(2, 4).double()), model.state_dict(), model.basis


@on(*REDUCING, "offload-2")
def test_buffers_and_other_parameters_follow_ddp(rank, size):
    for accumulation in ((1, False), (2, False), (2, True)):
        ours, theirs = (train(rank, with_ddp, *accumulation) for with_ddp in (False, True))
        torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-7)


@on("shared-3")
def test_ranks_may_make_different_numbers_of_backward_calls(rank, size):
    model = Mixed()
    optimizers = (
        torch.optim.SGD(model.outside.parameters()),
        shoal.optim.SGD(model.body.parameters()),
    )
    for _ in range(2):
        for _ in range(rank):
            model(torch.randn(5, 4) + rank).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    states = [None] * size
    dist.all_gather_object(states, model.state_dict())
    torch.testing.assert_close(states[rank], states[0], rtol=0, atol=0)


@on("shared-2")
def test_what_is_each_ranks_own_can_be_kept(rank, size):
    torch.manual_seed(rank)
    for options, ignored in (({"sync_model": False}, []), ({}, ["basis", "frozen.weight"])):
        model = Mixed()
        nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            model, ignored
        )
        own = [model.basis.clone(), model.frozen.weight.clone()]
        optimizer = shoal.optim.SGD(model.body.parameters(), **options)
        model(torch.randn(5, 4)).backward()
        optimizer.step()
        assert_same_bits([model.basis, model.frozen.weight], own)


@on("shared-2")
def test_a_wrapper_on_one_rank_is_not_taken_for_the_model(rank, size):
    torch.manual_seed(rank)
    model = Mixed()
    wrapper = nn.ModuleList([model, nn.Linear(3, 3)]) if rank else None
    shoal.optim.SGD(model.body.parameters())
    bases = [None] * size
    dist.all_gather_object(bases, model.basis)
    assert torch.equal(*bases) and (rank == 0 or len(wrapper) == 2)


@on("shared-2", "device-2", "offload-2")
def test_aliases_from_before_the_optimizer_follow_training(rank, size):
    aliases = {}

    def prepare(model):
        aliases["flat"] = flat = nn.utils.parameters_to_vector(list(model)[1:]).detach()
        nn.utils.vector_to_parameters(flat, list(model)[1:])
        aliases["state"], aliases["views"] = model.state_dict(), [p.detach()[1:] for p in model]

    twins = Twins(bag(5, 7, 9), bag_loss, prepare=prepare).train(2)
    twins.assert_close(aliases["state"], twins.reference.state_dict())
    twins.assert_close(aliases["views"], [p.detach()[1:] for p in twins.reference])
    for views in (aliases["views"], [p.detach()[1:] for p in twins.reference]):
        views[0].zero_(), views[1].zero_()
    twins.train(1)
    with pytest.raises(RuntimeError, match="shared its memory with several parameters"):
        aliases["flat"].sum()


@on("shared-2")
def test_a_numpy_array_that_could_not_follow_is_refused(rank, size):
    model = nn.Linear(3, 3)
    arrays = [model.weight.detach().numpy()]
    with pytest.raises(ValueError, match='NumPy array shares the memory of parameter "weight"'):
        shoal.optim.SGD(model.parameters())
    arrays.clear()
    shoal.optim.SGD(model.parameters())


@on(*SHARDED)
def test_a_forked_child_keeps_its_weights(rank, size):
    twins = Twins(bag(5, LARGE), bag_loss).train(1)
    context, children = multiprocessing.get_context("fork"), []
    trained = context.Event()

    def child(expected):
        torch.set_num_threads(1)
        trained.wait(30)
        assert_same_bits(weights_of(twins.model), expected)

    for _ in range(2):
        for model in twins.models:
            model[0].data.mul_(0.5)
        if rank == 1:
            children.append(context.Process(target=child, args=[weights_of(twins.model)]))
            children[-1].start()
        twins.train(2)
    trained.set()
    for process in children:
        process.join()
        assert process.exitcode == 0


def two_parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).double()
    model[0].register_buffer("constant", torch.ones(4))
    model.forward = lambda x, order: functools.reduce(lambda x, i: model[i](x), order, x)
    return model


def sample(rank, step):
    return torch.arange(4.0).double().add(rank + 3 * step).sin()


@on(*REDUCING)
def test_two_optimizers_whose_parts_the_ranks_use_differently(rank, size):
    def run(with_ddp):
        model = wrapped = two_parts()
        if with_ddp:
            wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        package = torch.optim if with_ddp else shoal.optim
        optimizers = [package.SGD(part.parameters(), 0.1) for part in model]
        norms = []
        for step, orders in enumerate([([0, 1], [1, 0]), ([0], [1]), ([1], [0, 1])]):
            wrapped(sample(rank, step), orders[rank % 2]).square().sum().backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        return norms, model.state_dict()

    torch.testing.assert_close(run(False), run(True))


@on("shared-2")
def test_parameters_that_move_to_torchs_optimizer_are_still_averaged(rank, size):
    def run(with_ddp):
        model = two_parts()
        wrapped = nn.parallel.DistributedDataParallel(model) if with_ddp else model
        package = torch.optim if with_ddp else shoal.optim
        optimizers = [package.Adam(model.parameters(), 0.1)]
        for step in range(4):
            if step == 1:
                optimizers = [package.Adam(model[0].parameters(), 0.1)]
                optimizers.append(torch.optim.RMSprop(model[1].parameters()))
                gc.collect()
            wrapped(sample(rank, step), [0, 1]).square().sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(run(False), run(True))


@on("shared-2")
def test_a_parameter_that_nothing_averages_is_refused(rank, size):
    def train_head(is_new, wrap=lambda layer: layer, **options):
        model = two_parts()
        ours = shoal.optim.SGD(model.parameters(), **options)
        if is_new:
            model[1] = nn.Linear(4, 4).double()
        else:
            del ours
        head, theirs = wrap(model[1]), torch.optim.SGD(model[1].parameters(), 0.1)
        head(sample(rank, 0)).square().sum().backward()
        theirs.step()

    for is_new in (False, True):
        with pytest.raises(RuntimeError, match="would train apart"):
            train_head(is_new)
        train_head(is_new, nn.parallel.DistributedDataParallel)
        train_head(is_new, sync_model=False)


@on("shared-2")
def test_every_buffer_is_shared_after_each_backward_call(rank, size):
    model = nn.Sequential(nn.BatchNorm1d(4))
    model.register_buffer("sum", torch.zeros(4), persistent=False)
    _optimizer = shoal.optim.SGD(model.parameters())
    model.sum += rank + 1
    model(torch.full((2, 4), rank + 1.0)).sum().backward()
    assert (model.sum.tolist(), model[0].running_mean.mul(10).round().tolist()) == ([1] * 4,) * 2
