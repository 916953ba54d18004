"""However gradients come about, the step gets their mean over the ranks."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from routes import EVERY_ROUTE, REDUCING, on
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import LARGE, Twins, assert_same_bits, bag, bag_loss, network_loss, noise, weights_of

import shoal.optim

ALL = ("alone", *REDUCING)

# Together these pass the 16 MiB that may wait to be reduced, and the last does so by itself.
HEAVY = bag(3 * LARGE, 11, 3 * LARGE + 1, 3 * LARGE, 8 * LARGE + 3)


def using(choose):
    """A loss of the parameters `choose(rank, turn)`."""
    return lambda model, rank, turn: bag_loss(model, rank, turn, choose(rank, turn))


@on(*EVERY_ROUTE, "shared-5")
def test_several_backward_calls_add_up(rank, size):
    twins = Twins(bag(5, LARGE + 3, 70), bag_loss)
    for calls in (3, 4):
        twins.zero_grad()
        for _ in range(calls):
            twins.backward()
        twins.step()


@on(*REDUCING)
def test_unequal_numbers_of_backward_calls(rank, size):
    twins = Twins(bag(5, LARGE + 3, 70), bag_loss)
    for counts in [(0, 2, 1), (3, 1, 2), (1, 0, 0), (0, 0, 0), (1, 3, 0)]:
        twins.zero_grad()
        for call in range(3):
            busy = [call < count for count in counts]
            twins.backward(using(lambda rank, _, busy=busy: None if busy[rank] else []))
        twins.step()


@on(*ALL)
def test_step_clears_nothing(rank, size):
    twins = Twins(max_grad_norm=0.1)
    twins.step()
    twins.backward()
    twins.step()
    twins.step()
    twins.backward()
    twins.step()


@on(*ALL)
def test_every_way_to_clear_gradients(rank, size):
    def by_hand(model, _):
        for parameter in model.parameters():
            parameter.grad = None

    def through_data(model, _):
        for parameter in model.parameters():
            parameter.grad.data.zero_()

    def one_only(model, _):
        model[2].weight.grad = None

    twins = Twins()
    for clear in [
        lambda model, _: model.zero_grad(),
        lambda model, _: model.zero_grad(set_to_none=False),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        by_hand,
        through_data,
        one_only,
    ]:
        for calls_after in (0, 1):  # Zeros move the weights through momentum, and None does not.
            twins.backward()
            for pair in twins.pairs:
                clear(*pair)
            for _ in range(calls_after):
                twins.backward()
            twins.step()


@on(*REDUCING, "shared-4")
def test_gradients_arrive_in_another_order_on_each_rank(rank, size):
    def shuffled(rank, turn):
        return noise(6, rank, turn).argsort().tolist()

    Twins(bag(LARGE, 3, LARGE + 1, 40, LARGE + 2, 9), using(shuffled)).train()


@on("shared-2", "gloo-2")
def test_gradients_that_make_backward_pause(rank, size):
    orders = [[[0, 1, 2, 3, 4], [4, 3, 2, 1, 0]], [[1], [0, 2, 3, 4]], [[0, 2, 3, 4], [1]]]
    Twins(HEAVY, using(lambda rank, turn: orders[turn - 1][rank])).train(len(orders))


@on("shared-2")
def test_paused_backward_does_not_deadlock_with_another_group(rank, size):
    twins = Twins(HEAVY, using(lambda rank, _: [] if rank == 1 else None))
    twins.backward()
    dist.barrier()
    twins.step()


@on(*ALL)
def test_unused_parameters_get_no_decay_and_no_moments(rank, size):
    twins = Twins(bag(9, 6, LARGE, 4), bag_loss, "AdamW", lr=0.1, weight_decay=0.5, eps=0.1)
    before = weights_of(twins.model)
    for user in [None, 0, None, size - 1, None]:
        twins.train(1, loss=using(lambda rank, _, user=user: [0, 1, 2] if rank == user else [0]))
        twins.zero_grad(set_to_none=False)
        twins.step()
    assert_same_bits(twins.model[3].detach(), before["3"])


@on(*ALL)
def test_tied_weights_count_once_beside_a_frozen_layer_and_a_buffer(rank, size):
    def make():
        model = nn.Sequential(nn.Embedding(11, 6), nn.Linear(6, 6), nn.Linear(6, 11)).double()
        model[2].weight = model[0].weight
        model[1].requires_grad_(False)
        model.register_buffer("scale", torch.ones(1))
        return model

    def loss(model, rank, turn):
        return model(torch.tensor([rank, turn, 3])).logsumexp(1).sum()

    twins = Twins(make, loss, max_grad_norm=0.5).train()
    assert twins.model[2].weight is twins.model[0].weight
    assert twins.model[1].weight.grad is None
    make().load_state_dict(twins.model.state_dict(), strict=True)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@on("alone", "shared-2")
def test_parameter_listed_twice_is_updated_once(rank, size):
    lists = iter([lambda model: [*model.parameters(), model[0].bias], nn.Module.parameters])
    Twins(groups=lambda model: next(lists)(model)).train()


@pytest.mark.parametrize("loss_scale", [1, 64])
@on(*ALL)
def test_freezing_and_thawing(rank, size, loss_scale):
    def frozen():
        return bag(5, 6, LARGE, 7)().requires_grad_(False)

    for schedule in [[{1}, {1, 3}, {0, 1, 2}, {2}, set(), {0, 3}], [{0, 1, 2, 3}]]:
        twins = Twins(frozen, bag_loss, loss_scale=loss_scale)
        for trainable in schedule:
            for model in twins.models:
                for index, parameter in enumerate(model):
                    parameter.requires_grad_(index in trainable)
            twins.zero_grad()
            twins.backward(run=twins.optimizer.backward)
            twins.backward(run=twins.optimizer.backward)
            twins.step()


@on(*ALL)
def test_assigned_gradients(rank, size):
    twins = Twins(bag(5, (3, 4), LARGE), bag_loss)

    def assign(index):
        shape = twins.model[index].shape
        values = [noise(shape[::-1], r, twins.turn).t() for r in range(size)]
        twins.model[index].grad = values[rank]
        twins.reference[index].grad = sum(values) / size

    assign(1)
    twins.step()
    twins.backward()
    assign(2)  # Replaces what backward gave.
    twins.step()
    assign(0)
    twins.backward()  # Adds to it.
    twins.step()
    twins.step()


@on(*ALL)
def test_sparse_gradients(rank, size):
    def loss(model, rank, turn):
        return model(torch.tensor([rank, turn, turn, 20])).sin().sum()

    twins = Twins(lambda: nn.Embedding(21, 5, sparse=True).double(), loss)
    twins.backward()
    twins.backward()
    twins.step()
    twins.train()


@on(*EVERY_ROUTE)
def test_channels_last_and_transposed_parameters(rank, size):
    def make():
        model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 6, 1), nn.Linear(2, 9)).double()
        model[2].weight = nn.Parameter(torch.randn(2, 9).double().t())
        return model.to(memory_format=torch.channels_last)

    twins = Twins(make, lambda model, *key: model(noise((2, 3, 4, 4), *key)).sin().mean()).train()
    ours, theirs = ([p.stride() for p in model.parameters()] for model in twins.models)
    assert ours == theirs


@on(*ALL)
def test_gradients_that_are_views(rank, size):
    def loss(model, rank, turn):
        # These give an expanded scalar, a transpose, and one tensor for two parameters.
        flipped = model[1].t() * noise((3, 4), rank, turn)
        return model[0].sum() * (rank + 1) + flipped.sum() + (model[2] + model[3]).sin().sum()

    Twins(bag(LARGE, (4, 3), 6, 6), loss).train()


@on(*REDUCING)
def test_gradient_that_the_caller_overwrites_after_backward(rank, size):
    twins = Twins(bag(LARGE, 5), bag_loss)
    buffers = [torch.empty_like(parameter) for parameter in twins.model]
    for call in range(4):
        for buffer in buffers:
            buffer.fill_(call + rank)
        torch.autograd.backward([parameter.clone() for parameter in twins.model], buffers)
    for parameter in twins.reference:
        parameter.grad = torch.full_like(parameter, 6 + 2 * (size - 1))
    twins.step()


@pytest.mark.parametrize("reentrant", [False, True])
@on(*ALL)
def test_activation_checkpointing(rank, size, reentrant):
    def make():
        return nn.ModuleList(nn.Linear(width, width) for width in (512, 512, 512)).double()

    def saved(function, *inputs):
        return checkpoint(function, *inputs, use_reentrant=reentrant)

    def reused(model, x):
        return model[0](saved(model[1], saved(model[1], model[0](x))))

    def all_inside(model, x):
        return saved(model[0], saved(model[2], x.requires_grad_()))

    def nested(model, x):
        return saved(lambda y: saved(model[1], saved(model[2], y)), x.requires_grad_())

    def given_a_parameter(model, x):
        return saved(lambda bias: model[1](x + bias), model[0].bias)

    twins = Twins(make)
    shapes = [reused, all_inside, nested, given_a_parameter]

    def loss(model, rank, turn):
        return shapes[(rank + turn) % 4](model, noise((2, 512), rank, turn)).square().mean()

    for _ in shapes:
        twins.zero_grad()
        twins.backward(loss)
        twins.clip(0.1)
        twins.step()


@on(*ALL)
def test_retry_after_backward_throws(rank, size):
    def fail(_):
        raise ArithmeticError

    twins = Twins(bag(LARGE, 5, LARGE, 6), bag_loss).train(1)
    for set_to_none in (True, False):
        # Each rank gets a different distance before it fails.
        with twins.model[rank % 3].register_hook(fail), pytest.raises(ArithmeticError):
            bag_loss(twins.model, rank, 0).backward()
        twins.zero_grad(set_to_none=set_to_none)
        twins.backward()
        twins.step()


@on(*ALL)
def test_autograd_grad_leaves_the_gradients_alone(rank, size):
    twins = Twins()
    twins.backward()
    if rank == 0:
        found = [
            torch.autograd.grad(network_loss(model, 9, 9), list(model.parameters()))
            for model in twins.models
        ]
        twins.assert_close(*found)
    twins.step()


@on("alone", "shared-2")
def test_gradient_penalty_retained_graphs_and_chosen_inputs(rank, size):
    def penalty(model, rank, turn):
        loss = network_loss(model, rank, turn)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    twins = Twins().train(loss=penalty)

    def in_parts(loss):
        parameters = list(twins.model.parameters())
        loss.backward(inputs=parameters[:3], retain_graph=True)
        loss.backward(inputs=parameters[3:])

    twins.train(run=in_parts)


@on("alone", "shared-2")
def test_graph_from_before_a_step_is_refused(rank, size):
    twins = Twins()
    stale = network_loss(twins.model, rank, 0)
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@on(*ALL)
def test_hooks_run_once_and_can_change_a_gradient(rank, size):
    twins = Twins()
    for model in twins.models:
        model[0].weight.register_hook(lambda gradient: 3 * gradient)
    seen = []
    for parameter in twins.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append((id(p), p.grad is None)))
    twins.train(2)
    assert sorted(seen) == sorted([(id(p), False) for p in twins.model.parameters()] * 2)


@on(*REDUCING)
def test_no_sync_gives_the_same_sum(rank, size):
    twins = Twins(bag(5, LARGE, 70), bag_loss)
    for last_call in (using(lambda rank, _: [rank]), None, using(lambda *_: [])):
        twins.zero_grad()
        with twins.optimizer.no_sync():
            twins.backward()
            twins.zero_grad(set_to_none=last_call is None)
            twins.backward(using(lambda rank, _: [rank, 2 - rank]))
            with twins.optimizer.no_sync():
                twins.backward()
            for model in twins.models:
                model[1].grad.mul_(0.5)
        twins.backward(last_call)
        twins.clip(1)
        twins.step()


@on("gloo-2", "device-2")
def test_no_sync_sends_nothing(rank, size):
    def written():
        dist.barrier()
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    twins = Twins(bag(5, LARGE), bag_loss).train(1)
    before = written()
    twins.zero_grad()
    with twins.optimizer.no_sync():
        for _ in range(3):
            twins.backward()
    assert written() - before < 1000
    twins.backward()
    twins.step()
    assert written() - before > LARGE


@on("shared-2")
def test_a_graph_through_dot_grad_is_refused(rank, size):
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = shoal.optim.SGD([weight], 0.25)
    with pytest.warns(UserWarning, match="create_graph"):
        weight.square().sum().backward(create_graph=True)
    for penalty in (torch.square, torch.norm):
        with pytest.raises(RuntimeError, match="has no graph"):
            penalty(weight.grad)
    torch.nn.utils.clip_grad_value_([weight], 1)
    optimizer.step()
    assert weight.tolist() == [0.75] * 3
