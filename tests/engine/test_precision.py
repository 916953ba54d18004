"""The types of a model's tensors and inputs, and the values that its ranks start from."""

import pytest
import torch
from deepspeed_script import config_for, notices, weights
from ranks import on_ranks, run_ranks
from torch import nn

import shoal


class Layer(nn.Module):
    _keep_in_fp32_modules_strict = ("sinks", "rout*bias")
    _keep_in_fp32_modules = ("linear.bias",)

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.sinks = nn.Parameter(torch.full([4], 1.0001))
        self.register_buffer("routing_bias", torch.ones(4, dtype=torch.bfloat16))

    def forward(self, x):
        return (self.linear(x) * self.sinks).to(x.dtype)


def start(stage, precision, names="auto", **zero):
    model = nn.Sequential(Layer())
    model.sinks = nn.Parameter(torch.ones(2))  # The layer's names do not reach it.
    config = config_for(stage, 1, data_types={"keep_in_fp32_modules": names})
    config[precision] = (
        {"enabled": True, "loss_scale": 4} if precision == "fp16" else {"enabled": 1}
    )
    config["zero_optimization"] |= zero
    return shoal.initialize(model=model, config=config)[0]


def in_float32(engine):
    return {name for name, it in engine.module.state_dict().items() if it.dtype == torch.float32}


def run_kept(rank, size):
    for precision, more in [("bf16", set()), ("fp16", {"0.linear.bias"})]:
        engine = start(3, precision)
        assert in_float32(engine) == {"0.sinks", "0.routing_bias", *more}
        assert (weights(engine.module)["0.sinks"] == 1.0001).all()
    engine = start(3, "bf16")
    engine.backward(engine(torch.full([4], rank + 1, dtype=torch.bfloat16)).sum())
    engine.step()
    sinks = [torch.empty(4) for _ in range(size)]
    torch.distributed.all_gather(sinks, weights(engine.module)["0.sinks"])
    assert torch.equal(*sinks) and (sinks[0] != 1.0001).all()

    assert in_float32(start(3, "bf16", [])) == set()
    assert in_float32(start(3, "bf16", ["^sinks", "l*ght"])) == {"sinks", "0.linear.weight"}
    with notices() as lines:
        start(3, "bf16", ["sinks", "SINKS"])
    assert [line.split()[1] for line in lines if "matches no" in line] == ['"SINKS"'] * (rank == 0)
    for stage, zero in [(2, {}), (3, {"offload_param": {"device": "cpu"}})]:
        with notices() as lines:
            assert in_float32(start(stage, "bf16", **zero)) == {"0.routing_bias"}
        assert any("only stage 3" in line for line in lines) == (rank == 0)
        with pytest.raises(shoal.engine.ConfigError, match="only stage 3"):
            start(stage, "bf16", ["sinks"], **zero)


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1]], ids=str)
def test_what_is_kept_in_float32(nodes):
    run_ranks(run_kept, 2, nodes=nodes)


class Types(nn.Linear):
    def forward(self, pair, named):
        return pair[0].dtype, pair[1]["ids"].dtype, named.dtype, torch.is_autocast_enabled("cpu")


@on_ranks(1)
def test_auto_cast_and_the_scripts_own_autocast(rank, size):
    config = config_for(0, fp16={"enabled": True, "auto_cast": True})
    engine = shoal.initialize(model=Types(1, 1), config=config)[0]
    pair, named = [torch.ones(1), {"ids": torch.arange(1)}], torch.ones(1)
    for call in (engine, engine.module):
        assert call(pair, named=named) == (torch.float16, torch.int64, torch.float32, False)
    with torch.autocast("cpu"):
        assert engine(pair, named)[-1]
        torch.set_autocast_enabled("cuda", True)
        assert not engine(pair, named)[-1]


@on_ranks(1)
def test_a_backward_call_with_no_loss_scale_is_refused(rank, size):
    config = config_for(2, 1, fp16={"enabled": True})
    engine = shoal.initialize(model=nn.Linear(1, 1), config=config)[0]
    engine(torch.ones(1).half()).backward()
    with pytest.raises(RuntimeError, match="applies no loss scale"):
        engine.step()


def run_start(rank, size):
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 3))
        model.register_buffer("saved", torch.randn(2, 3).T)
        model.register_buffer("mask", torch.rand(9) < 0.5)
        model[0].register_buffer("unsaved", torch.randn(3).expand(2, 3), persistent=False)
        return model

    for stage in (0, 3):
        for kind in (torch.optim.SGD, torch.optim.Adamax):
            model = make(rank)
            own = kind(model[1].parameters())
            shoal.initialize(model=model, optimizer=own, config=config_for(stage))
            torch.testing.assert_close(weights(model), weights(make(0)), rtol=0, atol=0)
            assert torch.equal(model[0].unsaved, make(0)[0].unsaved)


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1]], ids=str)
def test_buffers_and_frozen_parameters_start_from_rank_0s(nodes):
    run_ranks(run_start, 2, nodes=nodes)
