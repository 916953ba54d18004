"""A sharded .grad reads, changes and lasts as an ordinary one does."""

import copy
import gc
import io
import math
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, on
from torch import nn
from twins import LARGE, MOMENTUM, Twins, bag, bag_loss, network_loss

import shoal.optim

ROUTES = (*REDUCING, "offload-2")


def gradients_of(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def check_gradients(twins):
    twins.assert_close(*map(gradients_of, twins.models))


def saved_and_loaded(gradient):
    file = io.BytesIO()
    torch.save(gradient, file)
    file.seek(0)
    return torch.load(file)


@on(*ROUTES)
def test_one_rank_reads_while_the_others_are_elsewhere(rank, size):
    twins = Twins(bag(5, LARGE, 70), bag_loss)
    reads = (
        torch.clone,
        lambda g: g[3:].sum(),
        lambda g: g.norm(1),
        lambda g: g.data.abs().max(),
        lambda g: torch.tensor(g[:5].tolist()),
        lambda g: torch.from_numpy(g.numpy()),
        lambda g: torch.from_dlpack(g),
        lambda g: pickle.loads(pickle.dumps(g)),
        saved_and_loaded,
        copy.deepcopy,
    )
    for read in reads:
        for phase in (twins.zero_grad, twins.backward, twins.backward, twins.optimizer.step):
            phase()
            if rank == size - 1 and phase != twins.zero_grad:
                twins.assert_close(*([read(p.grad) for p in model] for model in twins.models))
            dist.barrier()
        twins.torch_optimizer.step()
        twins.check()


@on("shared-2")
def test_reading_changes_no_bit(rank, size):
    def train(reads):
        torch.manual_seed(0)
        model = nn.Linear(33, 7).bfloat16()
        optimizer = shoal.optim.AdamW(model.parameters())
        for turn in range(4):
            model(torch.full((33,), rank + turn / 3).bfloat16()).square().sum().backward()
            if reads and rank == 0:
                assert model.weight.grad.isfinite().all()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return optimizer.state[model.weight]["exp_avg"]

    assert torch.equal(train(True), train(False))


@on("shared-2")
def test_a_read_after_the_last_step_outlasts_the_other_ranks_optimizer(rank, size):
    twins = Twins().train(1)
    if rank == 1:
        del twins.optimizer, twins.model
        gc.collect()
    dist.barrier()
    if rank == 0:
        check_gradients(twins)


@on(*ROUTES)
def test_edits_reach_the_step_and_the_next_backward(rank, size):
    def assign_to_data(p):
        p.grad.data = p.grad.data * 3

    def set_item(p):
        p.grad[1] = 0.5

    twins = Twins(bag(5, LARGE), bag_loss)
    for edit in (
        lambda p: nn.utils.clip_grad_value_([p], 0.1),
        lambda p: p.grad.add_(p.data, alpha=0.1),
        lambda p: p.grad.view(-1)[::2].zero_(),
        lambda p: p.grad.data.sign_(),
        lambda p: p.grad.numpy().__imul__(2),
        lambda p: torch.nan_to_num(p.grad * 2, out=p.grad),
        lambda p: setattr(p, "grad", p.grad.tanh()),
        assign_to_data,
        set_item,
    ):
        twins.zero_grad()
        for then in (twins.step, lambda: twins.clip(0.3), twins.backward):
            twins.backward()
            for model in twins.models:
                for parameter in model:
                    edit(parameter)
            then()
        check_gradients(twins)
        twins.step()


@on("shared-2")
def test_an_edit_on_one_rank_is_an_error(rank, size):
    twins = Twins()
    twins.backward()
    if rank == 0:
        twins.model[0].bias.grad.add_(1)
    with pytest.raises(RuntimeError, match="gradients differently"):
        twins.optimizer.step()


@on(*ROUTES)
def test_held_views_and_assigned_buffers_follow_backward(rank, size):
    twins = Twins(bag(5, 9), bag_loss)
    buffers = [torch.zeros(12, dtype=torch.float64) for _ in twins.models]
    for model, buffer in zip(twins.models, buffers, strict=True):
        model[1].grad = buffer[3:]
    twins.backward()
    views = [model[0].grad[1:] for model in twins.models]
    for _ in range(2):
        twins.backward()
        twins.clip(0.5)
        twins.assert_close(*views)
        twins.assert_close(*buffers)
        twins.step()
        for buffer in buffers:
            buffer.zero_()


@on(*ROUTES)
def test_a_gradient_that_is_put_aside_keeps_its_value(rank, size):
    for keep in (lambda g: g, torch.Tensor.detach, lambda g: g.data, lambda g: g.view_as(g)):
        twins = Twins()
        twins.backward()
        kept = [[keep(p.grad) for p in model.parameters()] for model in twins.models]
        twins.zero_grad()
        twins.backward()
        twins.assert_close(*([g.clone() for g in some] for some in kept))
        for model, gradients in zip(twins.models, kept, strict=True):
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient
        twins.step()


@on("shared-2")
def test_the_plain_loop_fetches_nothing(rank, size):
    twins = Twins().train(1)
    identities = [id(p.grad) for p in twins.model.parameters()]
    for _ in range(2):
        twins.zero_grad()
        twins.backward()
        twins.clip(0.1)
        twins.step()
    # A placeholder is replaced only if its values had to be put aside.
    assert identities == [id(p.grad) for p in twins.model.parameters()]


@pytest.mark.parametrize("drops_first", [False, True])
@on(*REDUCING)
def test_a_new_optimizer_gets_the_gradient(rank, size, drops_first):
    for library in (shoal.optim, torch.optim):
        twins = Twins().train(1)
        twins.backward()
        first = twins.optimizer
        if drops_first:
            del first, twins.optimizer
        library.SGD(twins.model.parameters(), **MOMENTUM).step()
        torch.optim.SGD(twins.reference.parameters(), **MOMENTUM).step()
        twins.check()


@on("shared-2")
def test_a_model_with_gradients_can_change_its_type_after_training(rank, size):
    twins = Twins().train(1)
    del twins.optimizer
    for model in twins.models:
        model.float()
    check_gradients(twins)


@on(*ROUTES)
def test_grad_is_none_where_no_rank_used_the_parameter(rank, size):
    twins = Twins(
        bag(5, 6, 7), lambda model, rank, turn: bag_loss(model, rank, turn, [min(rank, 1)])
    )
    for phase in (twins.backward, twins.step, twins.backward):
        phase()
        assert [p.grad is None for p in twins.model] == [False, False, True]


@on("shared-2")
def test_asking_for_an_unused_gradient_does_not_wait_for_a_rank_that_waits(rank, size):
    twins = Twins(bag(5, 6), lambda model, rank, turn: None if rank else model[0].sum())
    twins.backward()
    assert twins.model[1].grad is None
    dist.barrier()
    twins.step()


@on(*ROUTES)
def test_assigned_gradients_are_averaged_before_they_are_clipped(rank, size):
    twins = Twins(bag(4), bag_loss)
    of_ranks = torch.linspace(-9, 20, 4 * size, dtype=torch.float64).view(size, 4)
    for clip in (
        lambda p: nn.utils.clip_grad_norm_(p, 1),
        lambda p: nn.utils.clip_grad_norm_(p, 1, 1),
        lambda p: nn.utils.clip_grad_norm_(p, 1, math.inf, foreach=True),
        lambda p: nn.utils.clip_grad_value_(p, 5),
    ):
        twins.model[0].grad, twins.reference[0].grad = of_ranks[rank].clone(), of_ranks.mean(0)
        twins.assert_close(*(clip(model.parameters()) for model in twins.models))
        twins.step()


@on("shared-2")
def test_one_rank_logs_the_norm_of_an_assigned_gradient(rank, size):
    twins = Twins(bag(4), bag_loss)
    for model in twins.models:
        model[0].grad = torch.ones_like(model[0])
    if rank == 0:
        assert twins.model[0].grad.norm() == 2
    dist.barrier()
    twins.step()


@on("shared-2", "device-2")
def test_a_backward_call_counts_while_data_is_swapped(rank, size):
    twins = Twins(loss_scale=64)
    twins.backward(run=twins.optimizer.backward)
    kept = {p: p.data for model in twins.models for p in model.parameters()}
    for parameter, data in kept.items():
        parameter.data = data + 0.01
    twins.backward(run=twins.optimizer.backward)
    for parameter, data in kept.items():
        parameter.data = data
    twins.step()


@on("shared-2")
def test_values_inside_no_sync_are_refused_where_they_are_averaged_already(rank, size):
    twins = Twins()
    with twins.optimizer.no_sync():
        twins.backward()
    if twins.optimizer.shares_weights and shoal.node_of(1) == 0:
        with pytest.raises(RuntimeError, match="outside no_sync"):
            twins.model[0].bias.grad.clone()
    twins.backward()
    check_gradients(twins)


@on("device-2")
def test_values_inside_no_sync_are_the_ranks_own(rank, size):
    twins = Twins()
    with twins.optimizer.no_sync():
        network_loss(twins.model, rank, 0).backward()
    network_loss(twins.reference, rank, 0).backward()
    check_gradients(twins)


@on("shared-2")
def test_a_tensor_that_is_given_a_placeholders_memory_raises(rank, size):
    twins = Twins()
    twins.backward()
    kept = torch.zeros(1)
    kept.data = twins.model[0].bias.grad.data
    for use in (kept.sum, kept.tolist, kept.numpy, lambda: kept.add_(1)):
        with pytest.raises(RuntimeError, match=r"sharded \.grad"):
            use()


@on("alone", "shared-2")
def test_a_loss_scale_reaches_no_other_optimizer_and_no_other_thread(rank, size):
    first, second, plain, torchs, threaded = (nn.Parameter(torch.zeros(4)) for _ in range(5))
    scaled = shoal.optim.SGD([first], lr=1, loss_scale=1024)
    optimizers = [
        scaled,
        shoal.optim.SGD([second], lr=1, loss_scale=8),
        torch.optim.SGD([torchs], lr=1),
    ]
    optimizers.append(shoal.optim.SGD([plain, threaded], lr=1))

    @torch.enable_grad()
    def in_another_thread(_):
        for work in (lambda: optimizers[1].backward(second.sum()), threaded.sum().backward):
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()

    middle = first * 1
    middle.register_hook(in_another_thread)
    scaled.backward((middle + plain + torchs).sum())
    for optimizer in optimizers:
        optimizer.step()
    assert torch.stack([first, second, plain, torchs, threaded]).eq(-1).all()
