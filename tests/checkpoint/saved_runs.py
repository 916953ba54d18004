"""Models, training and comparisons that the checkpoint tests share."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import shoal
from shoal.checkpoint import CheckpointError, _index

INDEX = "shoal-checkpoint.json"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls, "history": torch.arange(self.calls)}

    def set_extra_state(self, state):
        assert state["history"].tolist() == list(range(state["calls"]))
        self.calls = state["calls"]


class Awkward(nn.Module):
    """Has every kind of tensor that a checkpoint must tell apart."""

    def __init__(self, seed=0, dtype=torch.float32, memory_format=torch.contiguous_format):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(37, 11)
        self.conv = nn.Conv2d(11, 11, (3, 5), padding="same")
        self.norm = nn.BatchNorm2d(11)
        self.frozen = nn.Linear(11, 11).requires_grad_(False)
        self.unused = nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.rand(()) + 1)
        self.nothing = nn.Parameter(torch.empty(3, 0))
        self.head = nn.Linear(11, 37, bias=False)
        self.head.weight = self.embedding.weight
        self.counting = Counting()
        self.register_buffer("mask", torch.rand(4, 3).t() > 0.5)
        self.register_buffer("scratch", torch.rand(2), persistent=False)
        self.to(dtype).to(memory_format=memory_format)

    def forward(self, tokens):
        self.counting.calls += 1
        x = self.norm(self.conv(self.embedding(tokens).movedim(-1, 1))).movedim(1, -1)
        return self.head(self.frozen(nn.functional.dropout(x, 0.1))) * self.scale


def make_optimizer(model, kind="AdamW", **options):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1]},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return getattr(shoal.optim, kind)(groups, **{"lr": 0.01, "weight_decay": 0.1, **options})


def train(model, optimizer, steps=2, scheduler=None):
    """Trains an Awkward on data from torch's global generator."""
    for _ in range(steps):
        tokens = torch.randint(37, (2, 3, 3))
        optimizer.zero_grad()
        optimizer.backward(model(tokens).float().square().mean() / 1000)
        optimizer.step()
        if scheduler:
            scheduler.step()


def trained(seed=0, steps=2):
    model = Awkward(seed)
    optimizer = make_optimizer(model)
    torch.manual_seed(100 + (dist.get_rank() if dist.is_initialized() else 0))
    train(model, optimizer, steps)
    return model, optimizer


def weights(model):
    """A copy of every whole tensor of the model."""
    tensors = {k: v for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}
    return {
        k: (v.full_tensor() if isinstance(v, DTensor) else v).clone() for k, v in tensors.items()
    }


def optimizer_state(model, optimizer):
    """All of the optimizer's state, put together from the ranks without the checkpoint code."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    state = {}
    with optimizer._shards(overwriting=False) as shards:
        for shard, steps in zip(shards, optimizer._steps, strict=True):
            name = names[shard.parameter]
            state[f"{name}/steps"] = torch.tensor(steps)
            for slot, flat in shard.tensors.items():
                if steps or slot != "master" or isinstance(optimizer, shoal.optim.SGD):
                    state[f"{name}/{slot}"] = _whole(shard, flat, optimizer)
    return state


def _whole(shard, flat, optimizer):
    parameter = shard.parameter
    if isinstance(parameter, DTensor):
        local = flat.view(parameter.to_local().shape)
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        mesh, placements = parameter.device_mesh, parameter.placements
        return DTensor.from_local(local.clone(), mesh, placements, **layout).full_tensor()
    whole = torch.zeros(parameter.numel(), dtype=torch.float64)
    whole[shard.first : shard.first + len(flat)] = flat
    if not optimizer._is_alone:
        dist.all_reduce(whole, group=optimizer.process_group)
    return whole.to(flat.dtype).as_strided(parameter.shape, parameter.stride()).contiguous()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@contextmanager
def refused(match, model):
    """The block must raise CheckpointError and leave the model's weights as they were."""
    before = weights(model)
    with pytest.raises(CheckpointError, match=match):
        yield
    assert_same(weights(model), before)


def read_index(folder):
    return json.loads(Path(folder, INDEX).read_text())


def rewrite_index(folder, edit):
    """Edits the index and gives it a right checksum."""
    index = read_index(folder)
    for key in ("format", "version", "xxh3"):
        del index[key]
    edit(index)
    Path(folder, INDEX).write_bytes(_index.serialize(index))


def shard_files(folder):
    return sorted(Path(folder).glob("*/*.safetensors"))


def stored_elements(folder, tensor_id):
    return sum(math.prod(p["shape"]) for p in read_index(folder)["tensors"][tensor_id]["pieces"])
