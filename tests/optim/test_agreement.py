"""Which ranks train together, and what they are told when they differ."""

import pytest
import torch
import torch.distributed as dist
from ranks import exchange, init_group, on_ranks
from routes import REDUCING, on
from torch import nn
from twins import Twins, bag, bag_loss, network, network_loss

import shoal


@on("shared-5", "gloo-5")
def test_disjoint_groups_train_apart(rank, size):
    groups = [dist.new_group(ranks) for ranks in ([0, 3], [1, 4], [2])]
    Twins(process_group=groups[rank % 3]).train(2 + rank % 3)
    with pytest.raises(ValueError, match="not a member"):
        shoal.optim.SGD(network().parameters(), process_group=groups[(rank + 1) % 3])
    Twins().train(1)


@on("shared-3", "gloo-3", timeout=10)
def test_overlapping_groups(rank, size):
    everyone = Twins()
    for ranks in ([0, 1], [1, 2], [0, 1]):
        group = dist.new_group(ranks)
        if rank in ranks:
            Twins(process_group=group).train(1)
        everyone.train(1)


@on("shared-2", "gloo-2")
def test_group_whose_ranks_are_not_in_order(rank, size):
    Twins(process_group=dist.new_group([1, 0], sort_ranks=False)).train(1)


@on_ranks(2, backend="gloo")
def test_shoal_group_in_a_gloo_job(rank, size):
    twins = Twins(process_group=dist.new_group(backend="shoal")).train()
    assert twins.optimizer.shares_weights


@on_ranks(2, backend=None)
def test_optimizer_made_before_the_group_does_not_train_alone(rank, size):
    model = network()
    optimizer = shoal.optim.SGD(model.parameters())
    init_group(rank, size)
    with pytest.raises(RuntimeError, match=r"shoal: .*group"):
        network_loss(model, rank, 0).backward()
        optimizer.step()


@on(*REDUCING)
def test_collectives_of_the_program_do_not_mix_with_the_reduction(rank, size):
    twins = Twins()
    sums = []

    def add_up(_=None):
        dist.all_reduce(total := torch.ones(1))
        sums.append(total.item())

    twins.model[2].weight.register_hook(add_up)
    twins.backward()
    add_up()
    twins.step()
    assert sums == [size, size]


# What rank 1 builds in place of parameters of shapes (3, 4) and (2, 3), and what all are told.
ODD_MODELS = {
    "count": (bag((3, 4)), "2 parameters on rank 0, but 1 on rank 1"),
    "size": (bag((3, 4), (2, 4)), 'parameter "1" .* rank 1'),
    "dtype": (bag((3, 4), (2, 3), dtype=torch.float32), 'parameter "0" .* rank 1'),
    "shape": (bag((3, 4), (3, 2)), 'parameter "1" .* rank 1'),
    "strides": (lambda: bag((3, 4))().append(torch.ones(3, 2).double().t()), '"1" .* rank 1'),
}


@pytest.mark.parametrize("difference", ODD_MODELS)
@on(*REDUCING)
def test_different_models_are_refused(rank, size, difference):
    odd, text = ODD_MODELS[difference]
    model = (odd if rank == 1 else bag((3, 4), (2, 3)))()
    with pytest.raises(RuntimeError, match=text):
        shoal.optim.SGD(model.parameters())


@on(*REDUCING)
def test_different_settings_raise_and_change_nothing(rank, size):
    twins = Twins(kind="AdamW").train(1)
    group = twins.optimizer.param_groups[0]
    changes = {"lr": 0.5, "betas": (0.9, 0.5), "eps": 1, "weight_decay": 0, "maximize": True}
    for place, name, value in [
        *((group, *change) for change in changes.items()),
        (vars(twins.optimizer), "max_grad_norm", 1),
    ]:
        usual = place[name]
        if rank == 1:
            place[name] = value
        with pytest.raises(RuntimeError, match="differs between rank 0 and rank 1"):
            twins.optimizer.step()
        twins.check()
        place[name] = usual
    twins.step()


@on("shared-2")
def test_parameter_in_different_groups_is_refused(rank, size):
    parameters = list(bag(500, 500, 500)())
    groups = [{"params": parameters[: 1 + rank]}, {"params": parameters[1 + rank :], "lr": 1}]
    with pytest.raises(RuntimeError, match=r"shoal: .*rank 1"):
        shoal.optim.SGD(groups).step()


@pytest.mark.parametrize("edit", ["zero_grad", "scale", "late clip"])
@on(*REDUCING)
def test_gradients_treated_differently_raise(rank, size, edit):
    twins = Twins()
    with pytest.raises(RuntimeError, match="cleared or scaled their gradients differently"):
        twins.backward()
        if edit == "late clip":
            if rank == 1:
                twins.backward()
            nn.utils.clip_grad_norm_(twins.model.parameters(), 1e-3)
        elif rank == 1:
            twins.model.zero_grad() if edit == "zero_grad" else twins.model[0].bias.grad.mul_(2)
        twins.optimizer.step()
    exchange("raised", rank)


@on(*REDUCING)
def test_different_calls_raise(rank, size):
    twins = Twins(bag(3), bag_loss)
    with pytest.raises(RuntimeError, match=r"step\(\) on rank 0, but at add_param_group"):
        if rank == 1:
            twins.optimizer.add_param_group({"params": [torch.ones(1)]})
        else:
            twins.optimizer.step()


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: [torch.ones(2, device="meta")], "meta"),
        (lambda: [torch.ones(2, dtype=torch.complex64)], "complex64"),
        (lambda: [torch.ones(2, dtype=torch.int64)], "int64"),
        (lambda: [torch.ones(8)[::2]], "contiguous"),
        (lambda: [torch.ones(1).expand(3)], "contiguous"),
        (lambda: [torch.eye(2).to_sparse()], "sparse"),
        (lambda: nn.LazyLinear(2).parameters(), "lazy"),
        (lambda: [(whole := torch.ones(8))[:5], whole[4:]], "share memory"),
    ],
)
def test_unusable_parameters_are_refused(make, text):
    with pytest.raises(ValueError, match=f"shoal: .*{text}"):
        shoal.optim.SGD(make())


@on("alone", "shared-2")
def test_parameters_cut_from_one_tensor(rank, size):
    Twins(lambda: nn.ParameterList(torch.randn(9).double().split(4)), bag_loss).train()
