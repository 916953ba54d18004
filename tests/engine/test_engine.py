"""The engine against plain torch in one process, at each stage, on one node and across nodes."""

import contextlib
import copy
import io
import re
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from deepspeed_script import (
    Block,
    Model,
    adamw,
    assert_close,
    batch,
    config_for,
    is_split,
    notices,
    train,
    train_alone,
    weights,
)
from ranks import nodes_of_ranks, on_ranks, run_ranks
from torch import nn

import shoal


def start(stage, model=None, accumulation=2, optimizer=None, **keys):
    """Each rank builds other weights, and must end up with rank 0's."""
    model = model or Model(seed=dist.get_rank())
    config = config_for(stage, accumulation, **keys)
    return shoal.initialize(model=model, optimizer=optimizer, config=config)[0]


def check_every_stage_follows_one_process():
    reference = Model()
    norm = train_alone(reference, adamw(reference), 3, accumulation=4)
    assert norm > 0.5
    for stage in range(4):
        engine = start(stage, accumulation=4)
        train(engine, 3)
        assert_close(engine.module, reference)
        assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)
        assert (engine.global_steps, engine.global_samples) == (3, 24 * engine.world_size)
        assert is_split(engine) == (stage == 3 and len(set(nodes_of_ranks())) > 1)


def check_other_ways_to_accumulate():
    reference = Model()
    train_alone(reference, torch.optim.SGD(reference.parameters(), 0.1), 2, 3, max_norm=1e9)
    sgd = {"gradient_clipping": 0, "optimizer": lambda p: torch.optim.SGD(p, 0.1)}
    for stage in range(4):
        several, direct, told = (start(stage, accumulation=n, **sgd) for n in (1, 3, 7))
        for turn in range(6):
            tokens, is_last = batch(turn, dist.get_rank()), turn % 3 == 2
            with contextlib.nullcontext() if is_last else several.no_sync():
                several.backward(several(tokens) / 3)
            with torch.no_grad():
                several(tokens)  # Must not leave old weights gathered.
            if is_last:
                several.step()
            direct(tokens).backward()
            direct.step()
            told.set_gradient_accumulation_boundary(is_last)
            told.backward(told(tokens) / 3, scale_wrt_gas=False)
            told.step()
            assert told.was_step_applied() == is_last
        for engine in (several, direct, told):
            assert_close(engine.module, reference)


def check_mixing_the_two_ways_to_call_backward_is_refused():
    for stage in (1, 3):
        engine, tokens = start(stage), batch(0, dist.get_rank())
        engine(tokens).backward()
        (engine.module if stage == 1 else engine.optimizer).zero_grad()
        train(engine, 1)
        engine.backward(engine(tokens))
        engine.step()
        engine(tokens).backward()
        with pytest.raises(RuntimeError, match=r"both engine\.backward\(loss\) and loss\.backward"):
            engine.step()


def check_the_scripts_own_optimizer_and_scheduler():
    def make(model, kind, options):
        groups = [
            {"params": model.blocks.parameters(), "lr": 0.02},
            {"params": [model.head.weight]},
        ]
        optimizer = kind(groups, lr=0.01, **options)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    for kind, options, is_sharded in [
        (torch.optim.AdamW, {"fused": True, "betas": (0.5, 0.6)}, True),
        (torch.optim.SGD, {"momentum": 0.9}, True),
        (torch.optim.Adagrad, {"initial_accumulator_value": 0.1}, False),
        (torch.optim.RMSprop, {"eps": 1e-6}, False),
    ]:
        reference = Model()
        optimizer, scheduler = make(reference, kind, options)
        train_alone(reference, optimizer, 3, scheduler=scheduler)
        for stage in (1, 3):
            model = Model(seed=dist.get_rank())
            optimizer, scheduler = make(model, kind, options)
            with notices() as lines, warnings.catch_warnings():
                warnings.filterwarnings("error", module="torch.optim")
                engine, wrapped, _, same = shoal.initialize(
                    model=model,
                    optimizer=optimizer,
                    lr_scheduler=scheduler,
                    config=config_for(stage),
                )
                train(engine, 3)
            assert_close(model, reference)
            assert same is scheduler and engine.get_lr() == [0.02 / 8, 0.01 / 8]
            assert isinstance(wrapped, shoal.optim.ShardedOptimizer) == is_sharded
            is_told = not is_sharded and engine.global_rank == 0 and engine.world_size > 1
            assert any(f"no kernel for {kind.__name__}" in line for line in lines) == is_told


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.gain = nn.Sequential(Block(5)), nn.Parameter(torch.tensor(2.0))
        self.even, self.odd, self.never = (nn.Linear(5, 3) for _ in range(3))

    def forward(self, turn, rank):
        head = self.odd if turn >= 2 and rank % 2 else self.even
        return (head(self.body(batch(turn, rank) / 9)) * self.gain).square().mean()


def check_unused_parameters_have_a_gradient_of_zero():
    def loss(model, turn, rank):
        return model(turn, rank) + 0 * sum(parameter.sum() for parameter in model.parameters())

    for kind in (torch.optim.AdamW, torch.optim.Adamax):
        reference = Heads()
        train_alone(reference, kind(reference.parameters(), weight_decay=0.5), 3, loss=loss)
        for stage in (2, 3):
            engine = start(stage, Heads(), optimizer=lambda p, k=kind: k(p, weight_decay=0.5))
            for turn in range(6):
                engine.backward(engine(turn, engine.global_rank))
                engine.step()
            assert_close(engine.module, reference)


def check_16_bit_weights_keep_small_updates_and_small_gradients():
    """Each update is below the weights' precision, and unscaled gradients underflow float16."""
    for key, dtype in [("bf16", torch.bfloat16), ("fp16", torch.float16)]:
        for stage in (2, 3):
            for kind in (torch.optim.Adam, torch.optim.Adamax):
                model = nn.Linear(4, 3, bias=False)
                nn.init.ones_(model.weight)
                model.register_buffer("exact", torch.ones(1))
                keys = {key: {"enabled": True}}
                engine = start(stage, model, 1, lambda p, k=kind: k(p, 1e-4, eps=1e-20), **keys)
                for _ in range(30):
                    engine.backward(engine(torch.ones(4, dtype=dtype)).float().sum() * 1e-8)
                    engine.step()
                assert (weights(model)["weight"] == torch.tensor(0.997, dtype=dtype)).all()
                assert (model.weight.dtype, model.exact.dtype) == (dtype, torch.float32)


def check_overflow_skips_the_update_and_the_schedule():
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2, "min_loss_scale": 6}
    scheduler = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    scales = [16, 8, 6, 6, 6, 12, 12, 24, 24]
    for stage, kind in [(1, "Adam"), (3, "Adam"), (1, "Adamax"), (3, "Adamax")]:
        config = config_for(stage, 1, fp16=fp16, scheduler=scheduler, optimizer={"type": kind})
        engine, optimizer, *_ = shoal.initialize(model=Model(), config=config)
        for overflows, scale in zip([1, 1, 1, 0, 0, 0, 0, 0, 1], scales, strict=True):
            before, rate = weights(engine), engine.get_lr()
            is_culprit = overflows and engine.global_rank == engine.world_size - 1
            engine.backward(engine(batch(0, 0)) * (torch.inf if is_culprit else 1))
            engine.step()
            is_same = all(map(torch.equal, before.values(), weights(engine).values()))
            assert is_same == (rate == engine.get_lr()) == overflows != engine.was_step_applied()
            assert optimizer.loss_scale == scale
        assert (engine.skipped_steps, engine.global_steps) == (4, 9)
        optimizer.max_skipped_steps = 2
        engine.backward(engine(batch(0, 0)) * torch.nan)
        with pytest.raises(RuntimeError, match="not been finite for 2 steps"):
            engine.step()


def check_the_loader_deals_out_each_sample_once():
    config = config_for(0, dataloader_drop_last=True)
    samples = range(7 * dist.get_world_size())
    engine, _, loader, _ = shoal.initialize(
        model=Model(), training_data=samples, collate_fn=tuple, config=config
    )
    batches = [None] * engine.world_size
    dist.all_gather_object(batches, list(loader))
    assert len(loader) == 3
    assert (
        len({x for of_rank in batches for pair in of_rank for x in pair}) == 6 * engine.world_size
    )
    assert engine.local_rank == nodes_of_ranks()[: engine.global_rank].count(
        nodes_of_ranks()[engine.global_rank]
    )


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def run_checks(rank, size):
    for check in CHECKS:
        check()


@pytest.mark.parametrize("nodes", [[0], [0, 0, 0], [0, 1]], ids=str)
def test_training(nodes):
    run_ranks(run_checks, len(nodes), nodes=nodes)


@on_ranks(2, nodes=[0, 1])
def test_what_crosses_the_network(rank, size):
    def run(stage, *keys):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
        zero = {"stage": stage, **{f"zero_quantized_{key}": True for key in keys}}
        engine = start(stage, model, 2, lambda p: torch.optim.SGD(p, 0.1), zero_optimization=zero)
        first, before = weights(model)["0.weight"], shoal.stats().network.bytes_sent
        with mock.patch.object(
            engine.optimizer, "_accumulating", wraps=engine.optimizer._accumulating
        ) as defer:
            for turn in range(4):
                engine.backward(
                    engine(torch.arange(300.0).mul(turn + rank + 1).sin()).square().sum()
                )
                engine.step()
        assert defer.call_count == (2 if stage < 2 else 0)
        return shoal.stats().network.bytes_sent - before, weights(model)["0.weight"] - first

    exact_bytes, exact = run(3)
    for stage, keys, share_of_bytes in [
        (1, ["weights"], None),
        (2, ["gradients"], None),
        (3, ["gradients"], 0.8),
        (3, ["gradients", "weights"], 0.3),
    ]:
        sent, change = run(stage, *keys)
        assert 1e-3 < (change - exact).norm() / exact.norm() < 0.1
        assert not share_of_bytes or sent < share_of_bytes * exact_bytes


@on_ranks(2, nodes=[0, 1])
def test_ranks_that_run_different_blocks_of_sharded_weights_are_told(rank, size):
    class Experts(nn.Sequential):
        def forward(self, x):
            return self[rank](x)

    engine = start(3, Experts(nn.Linear(2, 2), nn.Linear(2, 2)))
    with pytest.raises(RuntimeError, match='one rank is running "0" and another "1"'):
        engine(torch.ones(2))


@on_ranks(2, backend="gloo", nodes=[0, 0])
def test_a_node_has_one_copy_even_if_the_script_asks_for_gloo(rank, size):
    model = Model(seed=rank)
    trained = [p for p in model.parameters() if p.requires_grad]
    engine, optimizer, *_ = shoal.initialize(
        model=model, model_parameters=trained, config=config_for(3)
    )
    assert optimizer.shares_weights and engine._setup._frozen.shares_weights
    train(engine, 2)
    reference = Model()
    train_alone(reference, adamw(reference), 2)
    assert_close(model, reference)

    with pytest.raises(shoal.engine.ConfigError, match=r'"gradient_clipping" differs .* rank 1'):
        start(1, gradient_clipping=rank)

    sparse, reference = (nn.Embedding(23, 2, sparse=True, _weight=torch.ones(23, 2)) for _ in "ab")
    engine = start(0, sparse, 1, torch.optim.SparseAdam, gradient_clipping=0)
    engine.backward(engine(batch(0, rank)).sum())
    engine.step()
    sum(reference(batch(0, peer)).sum() / size for peer in range(size)).backward()
    torch.optim.SparseAdam(reference.parameters()).step()
    assert_close(sparse, reference)


@on_ranks(1, backend=None)
def test_one_process_with_no_launcher(rank, size):
    shoal.init_distributed(dist_backend="nccl")
    config = config_for(2, steps_per_print=2, wall_clock_breakdown=True, overlap_com=1)
    untouched = copy.deepcopy(config)
    with notices() as lines, contextlib.redirect_stdout(io.StringIO()) as output:
        engine, *_ = shoal.initialize(model=Model(), config=config)
        train(engine, 5)
    assert config == untouched == engine.config and len(lines) == 1
    line = r"shoal: step=(\d), skipped=0, lr=\[0.01\], grad_norm=.*, forward=.*, backward=.*, step="
    assert re.findall(line, output.getvalue()) == ["2", "4"]
    assert engine.blocks is engine.module.blocks and not engine.eval().module.training

    layer = nn.Linear(2, 2)
    for keys, dtype in [
        ({"fp16": {"enabled": True, "auto_cast": True}}, torch.float16),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, torch.bfloat16),
    ]:
        assert start(0, copy.deepcopy(layer), **keys)(torch.ones(2)).dtype == dtype

    idle, optimizer, *_ = shoal.initialize(model=layer, config={"train_batch_size": 1})
    assert optimizer is None
    with pytest.raises(RuntimeError, match="has no optimizer"):
        idle.backward(idle(torch.ones(2)).sum())

    for arguments, message in [
        ({"config": None}, "needs one config"),
        ({"config_params": config}, "needs one config"),
        ({"mpu": object()}, "data-parallel only"),
        ({"optimizer": adamw(Model())}, "none of the model's parameters"),
        ({"optimizer": shoal.optim.AdamW}, "plain torch optimizer"),
        ({"config": config_for(0, scheduler={"type": "WarmupDecayLR"})}, "total_num_steps"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            shoal.initialize(**{"model": Model(), "config": config, **arguments})


@on_ranks(2)
def test_parameters_that_the_optimizer_is_not_given(rank, size):
    model = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1}
    inside, outside = (torch.optim.SGD([parameter], 1) for parameter in model)
    engine = shoal.initialize(model=model, optimizer=inside, config=config)[0]
    engine.backward((3 * model[0] + 8 * rank * model[1]).sum())
    with pytest.raises(RuntimeError, match="would train apart"):
        outside.step()
    engine.step()
    assert (engine.get_global_grad_norm(), model[0].item()) == pytest.approx((5, -0.6))
