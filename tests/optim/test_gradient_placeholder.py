"""Clipping, and what else a sharded .grad does without its values."""

import copy
import io
import math

import pytest
import torch
import torch.distributed as dist
from routes import REDUCING, on
from torch import nn
from twins import LARGE, Twins, assert_same_bits, bag, bag_loss, network_loss, weights_of


@on("alone", *REDUCING)
def test_norm_and_clip_factor_are_readable(rank, size):
    def loss(model, rank, turn):
        off_centre = rank - (size - 1) / 2
        return (6 + off_centre) * model[0][2] + (8 - off_centre) * model[1][-1]

    twins = Twins(bag(3, LARGE), loss, "SGD", lr=1, max_grad_norm=1)
    assert twins.optimizer.grad_norm is None
    twins.train(1)
    assert twins.optimizer.grad_norm == pytest.approx(10)
    assert twins.optimizer.clip_factor == pytest.approx(0.1)
    twins.optimizer.max_grad_norm = 11
    twins.train(1)
    assert twins.optimizer.clip_factor == 1


@pytest.mark.parametrize("foreach", [None, False, True])
@on("alone", *REDUCING)
def test_stock_clipping(rank, size, foreach):
    twins = Twins(bag(5, LARGE, 1, 70), lambda *arguments: bag_loss(*arguments, [0, 1, 2]))
    for limit, order in [(1, 2), (1e9, 2), (0.5, math.inf)]:
        twins.zero_grad()
        twins.backward()
        twins.clip(limit, norm_type=order, foreach=foreach)
        twins.clip(limit / 2, norm_type=order, foreach=foreach)
        twins.step()
        twins.backward()  # On top of the clipped gradient.
        twins.step()


@on("shared-3")
def test_stock_clipping_of_some_parameters(rank, size):
    twins = Twins()
    twins.backward()
    twins.assert_close(*(nn.utils.clip_grad_norm_(m[2].parameters(), 0.01) for m in twins.models))
    twins.step()


@on("shared-2")
def test_stock_clipping_sees_a_non_finite_gradient(rank, size):
    twins = Twins()
    for bad in (math.inf, math.nan):
        for order in (2, math.inf):
            twins.zero_grad()
            (twins.model[0].bias[3] * (bad if rank else 1)).backward()
            with pytest.raises(RuntimeError, match="non-finite"):
                nn.utils.clip_grad_norm_(twins.model.parameters(), 1, order, True)


@on(*REDUCING)
def test_scaling_and_norms(rank, size):
    twins = Twins()
    twins.backward()
    for model in twins.models:
        model[0].weight.grad.mul_(-3)
        model[0].bias.grad /= 4
        model[2].weight.grad.data.mul_(torch.tensor(0.25))
        model[2].bias.grad.detach().div_(2)
        model[4].bias.grad.mul_(0)
        torch._foreach_mul_([model[4].weight.grad], 2.0)
    for measure in (
        torch.Tensor.norm,
        lambda g: g.data.norm(2),
        lambda g: g.detach().norm(math.inf),
        torch.linalg.vector_norm,
        lambda g: torch.norm(g, dtype=torch.float64),
    ):
        twins.assert_close(*([measure(p.grad) for p in m.parameters()] for m in twins.models))
    twins.step()


@on("shared-2")
def test_scaling_by_a_list_of_numbers(rank, size):
    twins = Twins()
    twins.backward()
    for model in twins.models:
        torch._foreach_mul_([model[0].weight.grad, model[0].bias.grad], [2.0, 3.0])
    twins.step()


@on(*REDUCING)
def test_one_rank_can_read_a_norm(rank, size):
    twins = Twins()
    twins.backward()
    if rank == 1:
        twins.assert_close(*(model[0].weight.grad.norm() for model in twins.models))
    dist.barrier()
    twins.step()


@on("shared-2")
def test_model_with_placeholders_can_be_copied_saved_and_moved_nowhere(rank, size):
    twins = Twins()
    twins.backward()
    file = io.BytesIO()
    torch.save(twins.model, file)
    file.seek(0)
    copies = copy.deepcopy(twins.model), torch.load(file, weights_only=False)
    before = weights_of(twins.model)
    twins.model.cpu().double()
    twins.step()
    twins.train(1)
    for model in copies:
        assert_same_bits(weights_of(model), before)


@on("shared-2")
def test_norm_during_backward_raises(rank, size):
    twins = Twins()
    twins.model[0].weight.register_post_accumulate_grad_hook(lambda p: p.grad.norm() and None)
    with pytest.raises(RuntimeError, match="until backward has ended"):
        network_loss(twins.model, rank, 0).backward()


@on("shared-2")
def test_norm_from_before_a_peers_last_backward_is_not_passed_off(rank, size):
    twins = Twins()
    for turn in range(2 - rank):
        network_loss(twins.model, rank, turn).backward()
    with pytest.raises(RuntimeError, match="rank 1 read the gradient or its norm"):
        nn.utils.clip_grad_norm_(twins.model.parameters(), 1e9)
        twins.optimizer.step()
