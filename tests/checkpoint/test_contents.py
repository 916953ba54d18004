"""What a checkpoint can hold: names, schedulers and the user's state."""

import collections
import enum
import functools
import math
import pickle

import numpy
import pytest
import torch
from ranks import on_ranks
from saved_runs import Awkward, assert_same, read_index, trained, weights
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import shoal
from shoal.checkpoint import CheckpointError
from shoal.checkpoint._index import DTYPES


class Decay:
    def __init__(self):
        self.rate = 0.9

    def __call__(self, step):
        return self.rate**step


SCHEDULERS = {
    "lambda": lambda o: lr.LambdaLR(o, [Decay(), functools.partial(pow, 0.5)]),
    "multiplicative": lambda o: lr.MultiplicativeLR(o, lambda step: 0.9),
    "multi-step": lambda o: lr.MultiStepLR(o, [2, 5, 5]),
    "polynomial": lambda o: lr.PolynomialLR(o, 10),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: lr.CyclicLR(o, 0.01, 0.1, 2, mode="triangular2"),
    "one-cycle": lambda o: lr.OneCycleLR(o, 0.1, 10),
    "plateau": lambda o: lr.ReduceLROnPlateau(o, patience=1),
    "swa": lambda o: SWALR(o, 0.5),
    "nested": lambda o: lr.ChainedScheduler(
        [
            lr.SequentialLR(o, [lr.LinearLR(o), lr.CosineAnnealingLR(o, 9)], [2]),
            lr.MultiStepLR(o, [6]),
        ]
    ),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_torchs_schedulers_go_on_as_they_would_have(tmp_path, make, rate):
    def start():
        model = nn.Linear(2, 2)
        groups = [{"params": [p], "lr": rate(0.125)} for p in model.parameters()]
        optimizer = shoal.optim.AdamW(groups)
        return model, optimizer, make(optimizer)

    def advance(model, optimizer, scheduler):
        settings = []
        for _ in range(4):
            optimizer.step()
            scheduler.step(*[1.0] * isinstance(scheduler, lr.ReduceLROnPlateau))
            settings += [(float(g["lr"]), g["betas"]) for g in optimizer.param_groups]
        return settings

    unbroken, resumed = start(), start()
    advance(*unbroken)
    shoal.save_checkpoint(tmp_path, *unbroken)
    shoal.load_checkpoint(tmp_path, *resumed)
    assert advance(*resumed) == advance(*unbroken)


def round_trip(folder, state):
    shoal.save_checkpoint(folder, nn.Identity(), None, state=state)
    return shoal.load_checkpoint(folder, nn.Identity())


def test_plain_data_comes_back_with_its_types(tmp_path):
    state = {
        "numbers": [None, True, 2**100, -0.0, 1.0, 0.1 + 0.2, math.inf, -math.inf, math.nan],
        "text": ["", 'é\n"\ud800', b"\0\xff"],
        (1, "key"): ({3}, frozenset([4]), (), torch.Size([2, 3]), torch.bfloat16),
        7: collections.Counter({2: 1, 5: 2}),
        "tensor": collections.OrderedDict(b={"float": "inf"}, a={"tensor": "x"}),
        "numpy": [numpy.float64(0.1), numpy.bool_(True), numpy.arange(6, dtype="u4")[::-2]],
        "generator": numpy.random.default_rng(1).bit_generator.state,
    }
    assert repr(round_trip(tmp_path, state)) == repr(state)


def test_tensors_of_any_layout_come_back(tmp_path):
    base = torch.randn(4, 6, 5)
    state = [
        base,
        base.permute(2, 0, 1),
        base[1:, ::2, 3],
        base[0, 0, :1].expand(3, 2),
        base[0, 0, 0],
        base[:0],
        torch.randn(3, dtype=torch.complex64).conj(),
        nn.Parameter(base) * 2,
    ]
    assert_same(round_trip(tmp_path, state), state)


def test_every_dtype_keeps_its_bits(tmp_path):
    bits = torch.randint(2, (16,), dtype=torch.uint8)
    loaded = round_trip(tmp_path, [bits.view(dtype) for dtype in DTYPES.values()])
    assert [tensor.dtype for tensor in loaded] == list(DTYPES.values())
    assert all(tensor.view(torch.uint8).equal(bits) for tensor in loaded)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "of type object"),
        (print, "of type builtin_function"),
        (enum.IntEnum("Phase", "warm").warm, "of type Phase"),
        (collections.namedtuple("Point", "x")(1), "of type Point"),
        (numpy.array(["text"]), "of type ndarray"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "on the meta device"),
        (torch.zeros(2, dtype=torch.complex128), "torch.complex128"),
    ],
)
def test_other_state_is_refused_before_anything_is_written(tmp_path, value, cause):
    with pytest.raises(CheckpointError, match=rf"state\['run'\]\[1\] is {cause}"):
        round_trip(tmp_path / "new", {"run": [0, value]})
    assert not list(tmp_path.iterdir())


def test_loading_unpickles_nothing(tmp_path, monkeypatch):
    saved, optimizer = trained()
    shoal.save_checkpoint(tmp_path, saved, optimizer, state={"best": torch.ones(1)})
    for module, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.delattr(module, name)
    model, optimizer = trained(1)
    assert shoal.load_checkpoint(tmp_path, model, optimizer) == {"best": 1}
    assert_same(weights(model), weights(saved))


@on_ranks(2)
def test_wrappers_do_not_change_names(rank, size, tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        named_module = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return nn.Sequential(named_module, nn.Linear(2, 2), nn.Linear(2, 2), Awkward(seed).counting)

    def wrapped(model):
        model[1] = checkpoint_wrapper(DistributedDataParallel(model[1]))
        model[2] = torch.compile(model[2], backend="eager")
        return torch.compile(DistributedDataParallel(model), backend="eager")

    plain = make(0)
    plain[3].calls = 3
    shoal.save_checkpoint(tmp_path / "plain", plain, None)
    model = wrapped(make(1))
    shoal.load_checkpoint(tmp_path / "plain", model)
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert model.module[3].calls == 3
    shoal.save_checkpoint(tmp_path / "wrapped", model, None)
    assert list(read_index(tmp_path / "wrapped")["model"]) == list(plain.state_dict())


def test_a_module_whose_state_dict_has_copies_loads_them_itself(tmp_path):
    def transpose(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].t().contiguous()

    saved, model = nn.Linear(2, 3), nn.Linear(2, 3)
    for module in (saved, model):
        module.register_state_dict_post_hook(transpose)
        module.register_load_state_dict_pre_hook(transpose)
    shoal.save_checkpoint(tmp_path, saved, None)
    shoal.load_checkpoint(tmp_path, model)
    assert_same(list(model.parameters()), list(saved.parameters()))


def test_tied_weights_are_stored_once_and_load_into_an_untied_model(tmp_path):
    saved, optimizer = trained()
    shoal.save_checkpoint(tmp_path, saved, optimizer)
    names = read_index(tmp_path)["model"]
    assert names["head.weight"] == names["embedding.weight"]
    model = Awkward(1)
    model.head.weight = nn.Parameter(torch.zeros(37, 11))
    shoal.load_checkpoint(tmp_path, model)
    assert_same(weights(model), weights(saved))


def test_a_torch_optimizer_is_refused_with_a_way_that_works(tmp_path):
    model = nn.Linear(2, 2)
    optimizer, resumed = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    for call in (shoal.save_checkpoint, shoal.load_checkpoint):
        with pytest.raises(TypeError, match=r"not torch\.optim\.adamw\.AdamW.*optimizer=None"):
            call(tmp_path, model, optimizer)
    shoal.save_checkpoint(tmp_path, model, None, state=optimizer.state_dict())
    resumed.load_state_dict(shoal.load_checkpoint(tmp_path, model))
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@on_ranks(2)
def test_ranks_with_no_optimizer_make_one_save(rank, size, tmp_path):
    model = nn.BatchNorm1d(2)
    model.running_mean.fill_(rank)
    shoal.save_checkpoint(tmp_path / "all", model, None, state=rank)
    assert shoal.load_checkpoint(tmp_path / "all", nn.BatchNorm1d(2)) == 0
    alone, _ = torch.distributed.new_subgroups(1)
    shoal.save_checkpoint(tmp_path / str(rank), model, None, state=rank, process_group=alone)
    assert shoal.load_checkpoint(tmp_path / str(rank), model) == rank
