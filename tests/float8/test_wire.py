"""Narrow formats between nodes: the collectives, shoal.optim and DDP's hook."""

import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from network.spread import bytes_sent, nodes_in, on_nodes
from optim.twins import LARGE, assert_same_bits, bag, bag_loss, noise, weights_of
from ranks import host_of, nodes_of_ranks, on_ranks, one_node, run_ranks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shoal
from shoal import float8

# The relative error of one rounding, with some room.
ERRORS = {"float8": 0.03, "bfloat16": 0.002}
LONG = 150_001


def values(count, *key, dtype=torch.float32):
    return noise(count, *key, dtype=dtype)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_on_all(tensor):
    first = tensor.detach().clone()
    dist.broadcast(first, 0)
    assert torch.equal(tensor.detach().view(torch.uint8), first.view(torch.uint8))


def traffic_of(action):
    before = bytes_sent()
    action()
    total = torch.tensor(bytes_sent() - before)
    dist.all_reduce(total)
    return total.item()


def check_collectives(rank, size):
    cases = [(torch.float32, wire) for wire in ERRORS]
    cases += [(torch.bfloat16, "float8"), (torch.float16, "float8")]
    for (dtype, wire), count in itertools.product(cases, [LONG * size, 40_011 * size]):
        most = ERRORS[wire]
        inputs = [values(count, other, dtype=dtype) for other in range(size)]
        total = sum(each.double() for each in inputs)

        for op, expected in [(dist.ReduceOp.SUM, total), (dist.ReduceOp.AVG, total / size)]:
            tensor = inputs[rank].clone()
            float8.all_reduce(tensor, op, wire=wire)
            assert most / 4 < error(tensor, expected) < 1.5 * most
            assert_same_on_all(tensor)

            whole = inputs[rank].clone()
            part = whole.chunk(size)[rank if op == dist.ReduceOp.SUM else 0]
            float8.reduce_scatter(part, whole, op, async_op=True, wire=wire).wait()
            assert most / 4 < error(part, expected.chunk(size)[rank]) < most

        gathered = inputs[rank].clone()
        float8.all_gather(gathered, gathered.chunk(size)[rank], wire=wire)
        expected = torch.cat([each.chunk(size)[other] for other, each in enumerate(inputs)])
        assert most / 4 < error(gathered, expected) < most
        assert_same_on_all(gathered)
        assert wire == "float8" or torch.equal(gathered, expected.bfloat16().float())


@pytest.mark.parametrize("layout", ["01", "0010", "01201"])
def test_collectives_round_once_a_crossing_and_all_ranks_agree(layout):
    run_ranks(check_collectives, len(layout), nodes=nodes_in(layout))


@on_nodes("0101")
def test_bytes_feedback_and_odd_values(rank, size):
    tensor = values(4 * LONG, rank)
    full = traffic_of(lambda: dist.all_reduce(tensor.clone()))
    for wire, share in [("float8", 0.254), ("bfloat16", 0.5)]:
        sent = traffic_of(lambda wire=wire: float8.all_reduce(tensor.clone(), wire=wire))
        assert sent / full == pytest.approx(share, abs=0.002)

    tensor = values(LONG, rank)
    exact, feedback, mean = tensor.clone(), float8.Feedback(), 0
    dist.all_reduce(exact)
    for _ in range(20):
        float8.all_reduce(reduced := tensor.clone(), feedback=feedback)
        mean += reduced / 20
    assert error(mean, exact) < ERRORS["float8"] / 10

    for odd, wire, culprit in itertools.product([torch.nan, torch.inf], ERRORS, range(size)):
        spoilt = torch.zeros(LONG)
        spoilt[[5, -5]] = odd if rank == culprit else 0
        float8.all_reduce(spoilt, wire=wire, feedback=feedback)
        assert not spoilt[[5, -5]].isfinite().any() and spoilt[256:-256].count_nonzero() == 0
        float8.all_reduce(reduced := tensor.clone(), wire=wire, feedback=feedback)
        assert reduced.isfinite().all()

    # Nothing is gained by rounding these.
    for exact in (values(0), values(5), torch.arange(LONG), values(LONG).double()):
        float8.all_reduce(reduced := exact.clone())
        assert torch.equal(reduced, 4 * exact)
    strided = torch.zeros(LONG, 2)
    strided[:, 0] = 0.25
    float8.all_reduce(strided[:, 0])
    torch.testing.assert_close(strided, torch.tensor([1.0, 0]).expand(LONG, 2))

    with pytest.raises(ValueError, match="max cannot use float8 on the wire"):
        float8.all_reduce(tensor, dist.ReduceOp.MAX)
    with pytest.raises(dist.DistBackendError, match=r"(?s)disagree.*float8 on the wire"):
        float8.all_reduce(tensor, wire="float8" if rank == 0 else "bfloat16")


@one_node
@on_ranks(2)
def test_one_node_stays_exact_and_other_backends_are_refused(rank, size):
    float8.all_reduce(tensor := values(LONG, rank))
    assert torch.equal(tensor, values(LONG, 0) + values(LONG, 1))
    assert torch.equal(trained(rank, "float8"), trained(rank, None))

    gloo = dist.new_group(backend="gloo")
    with pytest.raises(ValueError, match='needs a group whose backend is "shoal", not gloo'):
        make("float8", process_group=gloo)
    with pytest.raises(ValueError, match='is gloo, not "shoal"'):
        float8.HookState(gloo)


def make(wire, dtype=torch.float32, kind=shoal.optim.AdamW, **options):
    torch.manual_seed(0)
    model = bag(5, LARGE + 1, (300, 301), 1, dtype=dtype)()
    return model, kind(model.parameters(), lr=0.01, wire=wire, **options)


def train(model, optimizer, rank, turns):
    for turn in turns:
        optimizer.zero_grad()
        bag_loss(model, rank, turn).backward()
        optimizer.step()
    return weights_of(model)


def trained(rank, wire, **options):
    return flat(train(*make(wire, **options), rank, range(10)))


def flat(weights):
    return torch.cat([each.flatten() for each in weights.values()])


def check_training(rank, size):
    start = flat(weights_of(make(None)[0]))
    exact = trained(rank, None, kind=shoal.optim.SGD)
    for wire, most in ERRORS.items():
        weights = trained(rank, wire, kind=shoal.optim.SGD)
        assert_same_on_all(weights)
        # With both errors fed back, ten steps are off by the rounding of about one.
        assert 0 < error(weights - start, exact - start) < most / 4

    whole = (trained(rank, wire, dtype=torch.float64) for wire in (None, "float8"))
    assert torch.equal(*whole)

    exact, weights = (trained(rank, w, dtype=torch.bfloat16) for w in (None, "float8"))
    assert_same_on_all(weights)
    assert 0 < error(weights - start, exact - start) < 0.06


@pytest.mark.parametrize(("layout", "sharing"), [("01", "1"), ("0120", "1"), ("010", "0")])
def test_training_follows_the_exact_wires(layout, sharing):
    options = {"nodes": nodes_in(layout), "env": {"SHOAL_SHARE_WEIGHTS": sharing}}
    run_ranks(check_training, len(layout), **options)


def count_bytes(rank, size):
    sent = {}
    for wire in (None, *ERRORS):
        pair = make(wire)
        train(*pair, rank, range(1))
        dist.barrier()
        before = host_of(rank).bytes_sent()
        train(*pair, rank, range(3))
        dist.barrier()
        sent[wire] = host_of(rank).bytes_sent() - before
    assert sent["float8"] < 0.28 * sent[None] and sent["bfloat16"] < 0.53 * sent[None]


def test_training_sends_a_quarter_or_half_of_the_bytes(new_hosts):
    run_ranks(count_bytes, 2, hosts=new_hosts(2))


@on_nodes("010")
def test_overflow_edits_frozen_weights_and_checkpoints(rank, size, tmp_path):
    model, optimizer = make("float8", state="float8")
    before = train(model, optimizer, rank, range(2))
    optimizer.zero_grad()
    # The owner of this element is on another node.
    (model[1][0] * (torch.inf if nodes_of_ranks()[rank] else 1)).backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same_bits(weights_of(model), before)

    with torch.no_grad():
        model[1].fill_(7)
        model[0].requires_grad_(False).fill_(-torch.inf)
    after = train(model, optimizer, rank, range(2, 4))
    assert optimizer.skipped_steps == 1 and after["2"].isfinite().all()
    assert (after["1"] - 7).abs().max() < 0.05 and after["0"].isneginf().all()

    shoal.save_checkpoint(tmp_path, model, optimizer)
    other, resumed = make("float8", state="float8")
    other[0].requires_grad_(False)
    train(other, resumed, rank, range(1))
    shoal.load_checkpoint(tmp_path, other, resumed)
    assert_same_bits(weights_of(other), weights_of(model))
    turns = range(4, 7)
    assert_same_bits(train(other, resumed, rank, turns), train(model, optimizer, rank, turns))


@on_nodes("010")
def test_the_ddp_hook_averages_with_feedback(rank, size):
    def wrapped(state=None):
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(600, 500), nn.Linear(500, 600)))
        if state:
            model.register_comm_hook(pickle.loads(pickle.dumps(state)), float8.ddp_hook)
        return model

    def gradient(model):
        model.zero_grad()
        model(values((4, 600), rank)).square().sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    exact = gradient(wrapped())
    for wire, most in ERRORS.items():
        model = wrapped(float8.HookState(wire=wire))
        gradients = [gradient(model) for _ in range(12)]
        assert most / 4 < error(gradients[0], exact) < 1.5 * most
        assert error(sum(gradients) / len(gradients), exact) < most / 3
        assert_same_on_all(gradients[-1])
