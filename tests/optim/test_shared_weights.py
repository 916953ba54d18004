"""Edits to weights that the ranks share, and who owns them."""

import gc

import pytest
import torch
import torch.distributed as dist
from ranks import exchange, on_ranks
from routes import EVERY_ROUTE, REDUCING, SHARDED, on, run_on
from torch import nn
from twins import (
    LARGE,
    MOMENTUM,
    Twins,
    bag,
    bag_loss,
    network,
    network_loss,
    noise,
    weights_of,
)

import shoal


def shares_weights(rank, size):
    return shoal.optim.SGD(network().parameters()).shares_weights


@pytest.mark.parametrize("layout", EVERY_ROUTE)
def test_says_whether_weights_are_shared(layout):
    assert set(run_on(layout, shares_weights)) == {layout.startswith(("shared", "offload"))}


@on(*EVERY_ROUTE)
def test_equal_edits_are_adopted(rank, size):
    def load(model):
        model.load_state_dict({k: noise(v.shape, k) for k, v in model.state_dict().items()})

    def through_numpy(model):
        model[1].detach().numpy()[LARGE // 2] = 9

    def there_and_back(model):
        saved = weights_of(model)
        load(model)
        model.load_state_dict(saved)

    twins = Twins(bag(5, LARGE + 1, 2000, 3), lambda *arguments: bag_loss(*arguments, [0, 1, 2]))
    for edit in (
        lambda model: model[0].data.mul_(0.5),
        lambda model: model[2].data.clamp_(-0.1, 0.1),
        lambda model: model[3].data.add_(1),  # It has no gradient.
        lambda model: nn.init.zeros_(model[1]),
        load,
        through_numpy,
        there_and_back,
    ):
        for edit_first in (True, False):
            twins.zero_grad()
            if not edit_first:
                twins.backward()
            for model in twins.models:
                edit(model)
            twins.check()
            if edit_first:
                twins.backward()
            twins.step()


@on(*SHARDED)
def test_edit_stays_on_its_rank_and_may_be_undone(rank, size):
    twins = Twins().train(1)
    saved = weights_of(twins.model)
    if rank == 1:
        twins.model[2].weight.data.zero_()
    dist.barrier()
    if rank != 1:
        twins.check()
    dist.barrier()
    if rank == 1:
        twins.model.load_state_dict(saved)
    twins.train(2)


@on(*SHARDED)
def test_unequal_edits_raise_until_they_are_made_equal(rank, size):
    twins = Twins().train(1)
    for editor in (0, size - 1):
        twins.zero_grad()
        twins.backward()
        if rank == editor:
            twins.model[2].bias.data[4] += 1
        with pytest.raises(RuntimeError, match=r'shoal: parameter "2\.bias" was changed in place'):
            twins.optimizer.step()
        dist.broadcast(twins.model[2].bias.data, editor)
        twins.reference[2].bias.data[4] += 1
        twins.step()


@on(*SHARDED)
def test_embedding_with_max_norm_raises(rank, size):
    model = nn.ModuleDict({"words": nn.Embedding(9, 50, max_norm=1)})
    optimizer = shoal.optim.SGD(model.parameters())
    model.words(torch.tensor([rank])).sum().backward()
    with pytest.raises(RuntimeError, match=r'"words\.weight".*max_norm'):
        optimizer.step()


@pytest.mark.parametrize("how", ["one rank", "transposed", "vector", "dtype", "share_memory"])
@on(*REDUCING)
def test_rebound_data_raises_on_every_rank(rank, size, how):
    twins = Twins(bag((4, 4), 3), bag_loss).train(1)
    twins.zero_grad()
    model = twins.model
    if how == "one rank" and rank == 1:
        model[0].data = model[0].data.clone()
    elif how == "transposed":
        model[0].data = model[0].data.t()
    elif how == "vector":
        nn.utils.vector_to_parameters(torch.ones(19).double(), model.parameters())
    elif how == "dtype":
        model.float()
    elif how == "share_memory":
        model.share_memory()
    bag_loss(model, rank, 0).backward()
    with pytest.raises(RuntimeError, match=r'parameter "0" has been given new memory'):
        twins.optimizer.step()


@on("alone")
def test_one_process_follows_rebound_data_of_the_same_form(rank, size):
    twins = Twins().train(1)
    for model in twins.models:
        model[0].weight.data = model[0].weight.data * 2
    twins.train(1)
    twins.model.float()
    with pytest.raises(RuntimeError, match=r'"0\.weight" has changed its dtype'):
        twins.optimizer.step()


@on("alone", "shared-2")
def test_changed_parameter_lists_raise(rank, size):
    twins = Twins().train(1)
    twins.optimizer.param_groups[0]["params"].pop()
    with pytest.raises(RuntimeError, match="add_param_group"):
        twins.optimizer.step()


@on(*REDUCING)
def test_each_parameter_has_a_storage_of_its_own(rank, size):
    parameters = list(Twins().train(1).model.parameters())
    assert [p.untyped_storage().nbytes() for p in parameters] == [p.nbytes for p in parameters]
    assert len({p.untyped_storage().data_ptr() for p in parameters}) == len(parameters)


@on("alone", *REDUCING)
def test_two_optimizers_on_one_model(rank, size):
    def half(start):
        return lambda model: list(model.parameters())[start::2]

    twins = Twins(bag(5, LARGE, LARGE, 7), bag_loss, groups=half(0))
    ours = shoal.optim.Adam(half(1)(twins.model), lr=0.1, eps=0.1)
    theirs = torch.optim.Adam(half(1)(twins.reference), lr=0.1, eps=0.1)
    for turn in range(4):
        twins.zero_grad()
        twins.backward(
            lambda *arguments: bag_loss(*arguments, [0, 1, 2, 3][:: (-1) ** arguments[1]])
        )
        for optimizer in (ours, theirs) if turn % 2 else ():
            optimizer.step()
            optimizer.zero_grad()
        twins.step()


@pytest.mark.parametrize("first_loss_scale", [1, 8])
@pytest.mark.parametrize("deleted", [False, True], ids=["kept", "deleted"])
@on("alone", *REDUCING)
def test_second_optimizer_takes_over(rank, size, deleted, first_loss_scale):
    twins = Twins(loss_scale=first_loss_scale)
    twins.train(2, run=twins.optimizer.backward)
    first = twins.optimizer
    twins.optimizer = shoal.optim.SGD(twins.model.parameters(), **MOMENTUM)
    twins.torch_optimizer = torch.optim.SGD(twins.reference.parameters(), **MOMENTUM)
    if deleted:
        del first
        gc.collect()
    twins.train()
    if size > 1 and not deleted:
        with pytest.raises(RuntimeError, match="another optimizer"):
            first.step()


@on(*SHARDED)
def test_model_is_an_ordinary_one_after_its_optimizer_is_deleted(rank, size):
    twins = Twins(sync_model=False).train(2)  # The ranks are going to train apart.
    twins.backward()
    del twins.optimizer
    gc.collect()
    for model in twins.models:
        network_loss(model, rank, 0).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    exchange("stepped", rank)
    twins.check()


@on_ranks(2)
def test_data_loader_workers(rank, size):
    twins = Twins()
    loader = torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork")
    for _ in range(3):
        twins.backward()  # The workers are forked while this is being reduced.
        for _ in loader:
            twins.train(1)
        for model in twins.models:
            model[0].bias.data.mul_(0.5)
