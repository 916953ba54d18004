"""A checkpoint that is damaged or does not fit changes nothing, and all ranks are told why."""

import os
import re
import shutil

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from saved_runs import (
    INDEX,
    Awkward,
    assert_same,
    make_optimizer,
    optimizer_state,
    refused,
    rewrite_index,
    shard_files,
    train,
    trained,
)
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, StepLR

import shoal
from shoal.checkpoint import CheckpointError


@pytest.fixture
def saved(tmp_path):
    model, optimizer = trained()
    shoal.save_checkpoint(tmp_path, model, optimizer, StepLR(optimizer, 1))
    return tmp_path


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = [
    (os.remove, "is missing"),
    (lambda path: os.truncate(path, path.stat().st_size - 1), "has .* bytes, not"),
    (lambda path: os.truncate(path, 0), "has 0 bytes"),
    (lambda path: flip_bit(path, 20), "is corrupted"),
    (lambda path: flip_bit(path, -1), "is corrupted"),
]


@on_ranks(3)
def test_a_damaged_shard_is_named_on_every_rank(rank, size, tmp_path):
    shoal.save_checkpoint(tmp_path, *trained())
    model, optimizer = trained(1)
    before = optimizer_state(model, optimizer)
    for path in shard_files(tmp_path):
        content = path.read_bytes()
        for damage, cause in DAMAGE:
            dist.barrier()
            if rank == 0:
                damage(path)
            with refused(f"{re.escape(str(path))} {cause}", model):
                shoal.load_checkpoint(tmp_path, model, optimizer)
            if rank == 0:
                path.write_bytes(content)
        dist.barrier()
    assert_same(optimizer_state(model, optimizer), before)
    train(model, optimizer)
    shoal.load_checkpoint(tmp_path, model, optimizer)


def test_damage_anywhere_in_the_index_is_found(saved):
    model, path = Awkward(1), saved / INDEX
    content = path.read_bytes()
    for position in [*range(80), *range(80, len(content), 97)]:
        flipped = content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        for damaged in (flipped, content[:position]):
            path.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=f"{INDEX} is damaged"):
                shoal.load_checkpoint(saved, model)


def test_a_newer_format_asks_for_an_upgrade(saved):
    path, model = saved / INDEX, Awkward(1)
    path.write_text(path.read_text().replace('"version": 1', '"version": 2', 1))
    with refused("format version 2.*upgrade Shoal", model):
        shoal.load_checkpoint(saved, model)


def weight_entry(index):
    return index["tensors"]["model/conv.weight"]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda i: i.update(folder=".."), "names '..'"),
        (lambda i: i.update(folder=f"../other/{i['folder']}"), "names '../other"),
        (lambda i: i["files"].update({"../a.safetensors": {}}), "names '../a.safetensors'"),
        (lambda i: i["files"].update({"/a.safetensors": {}}), "names '/a.safetensors'"),
        (lambda i: weight_entry(i)["pieces"][0].update(file="../a"), "wrong dtype, file"),
        (lambda i: weight_entry(i)["pieces"].clear(), "conv.weight.* each of its elements once"),
        (lambda i: weight_entry(i)["pieces"][0].update(dim_order=[3, 2, 1, 0]), "does not hold"),
        (lambda i: i.update(state={"pickle": ""}), "unknown type 'pickle'"),
        (lambda i: i.pop("tensors"), "is damaged"),
    ],
)
def test_a_wrong_index_with_a_right_checksum(saved, edit, cause):
    rewrite_index(saved, edit)
    model, optimizer = trained(1)
    with refused(cause, model):
        shoal.load_checkpoint(saved, model, optimizer)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.add_module("more", nn.Linear(1, 1)), 'it lacks "more.weight", "more.bias"'),
        (lambda m: delattr(m, "norm"), 'the model lacks "norm.weight", .* and 2 more'),
        (
            lambda m: m.add_module("unused", nn.Linear(3, 5)),
            r'"unused.weight" is float32\[3, 5\] in the checkpoint, but float32\[5, 3\]',
        ),
        (lambda m: m.unused.half(), r'"unused.weight" is float32.* but float16'),
        (lambda m: setattr(m.frozen, "bias", m.conv.bias), '"frozen.bias" is tied to "conv.bias"'),
    ],
)
def test_another_model(saved, change, cause):
    model = Awkward(1)
    change(model)
    with refused(cause, model):
        shoal.load_checkpoint(saved, model)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "on the meta device"),
        (lambda: nn.LazyLinear(2), "not initialised"),
    ],
)
def test_a_model_without_memory(tmp_path, make, cause):
    shoal.save_checkpoint(tmp_path, nn.Linear(2, 2), None)
    with pytest.raises(CheckpointError, match=f'"weight" is {cause}'):
        shoal.load_checkpoint(tmp_path, make())


def without_unused(model):
    model.unused.requires_grad_(False)
    return make_optimizer(model)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda m: make_optimizer(m, "SGD"), "saved with AdamW, not SGD"),
        (lambda m: make_optimizer(m, "Adam"), "saved with AdamW, not Adam;"),
        (lambda m: shoal.optim.AdamW(m.parameters()), '"scale" was saved in parameter group 1'),
        (lambda m: make_optimizer(m.requires_grad_()), 'did not have "frozen.weight"'),
        (without_unused, 'also had "unused.weight"'),
        (lambda m: [make_optimizer(m), make_optimizer(m)], "with 1 optimizers, not 2"),
        (lambda m: make_optimizer(Awkward()), "not in the model's state_dict"),
    ],
)
def test_another_optimizer(saved, make, cause):
    model = Awkward(1)
    optimizer = make(model)
    with refused(cause, model):
        shoal.load_checkpoint(saved, model, optimizer)


def test_another_scheduler(saved):
    model, optimizer = trained(1)
    with refused("saved with StepLR, not ExponentialLR", model):
        shoal.load_checkpoint(saved, model, optimizer, ExponentialLR(optimizer, 0.5))
    with refused("no state_dict.*state=", model):
        shoal.save_checkpoint(saved, model, optimizer, {"step": 1})


def test_no_checkpoint(tmp_path):
    model, file = Awkward(), tmp_path / "model.pt"
    file.write_text("mine")
    for path in (tmp_path, tmp_path / "absent", file):
        assert not shoal.checkpoint.exists(path)
        with refused(f"there is no {path}/{INDEX}", model):
            shoal.load_checkpoint(path, model)
    with refused("model.pt is a file; give a folder", model):
        shoal.save_checkpoint(file, model, None)
    assert file.read_text() == "mine"


@on_ranks(2)
def test_ranks_must_see_one_folder(rank, size, tmp_path):
    model, optimizer = trained()
    for name in "01":
        shoal.save_checkpoint(tmp_path / name / "run", model, optimizer, state=name)
    os.chdir(tmp_path / str(rank))  # One path, as on machines that share no disk.
    with refused("rank 1: .*/1/run is not the folder that rank 0 is saving to", model):
        shoal.save_checkpoint("run", model, optimizer)
    with refused("rank 1: .*/1/run has another checkpoint than rank 0", model):
        shoal.load_checkpoint("run", model, optimizer)
    if rank == 1:
        shutil.rmtree("run")
    with refused(f"rank 1: there is no run/{INDEX}", model):
        shoal.load_checkpoint("run", model, optimizer)

    if rank == 1:
        os.symlink(tmp_path / "0" / "run", "run")
    assert shoal.load_checkpoint("run", model, optimizer) == "0"
    shoal.save_checkpoint("run", model, optimizer, state="both")
    assert shoal.load_checkpoint("run", model, optimizer) == "both"


@pytest.mark.parametrize("carrier", ["shoal", "gloo"])
@on_ranks(2)
def test_one_ranks_mistake_raises_on_all(rank, size, tmp_path, carrier):
    group = dist.new_group(backend=carrier)
    model = Awkward()
    optimizer = make_optimizer(model, process_group=group)
    with refused("rank 1: state is of type object", model):
        shoal.save_checkpoint(tmp_path, model, optimizer, state=object() if rank else None)
    model.mask = torch.zeros(rank + 1)
    with refused(r'rank 1: it has "mask" as float32\[2\] where rank 0 has .*\[1\]', model):
        shoal.save_checkpoint(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())
    train(model, optimizer)


@on_ranks(2)
def test_optimizers_on_different_ranks(rank, size, tmp_path):
    alone = [dist.new_group([member]) for member in range(size)][rank]
    model = nn.Linear(2, 2)
    optimizers = shoal.optim.SGD([model.weight]), shoal.optim.SGD([model.bias], process_group=alone)
    with pytest.raises(ValueError, match="different ranks"):
        shoal.save_checkpoint(tmp_path, model, optimizers)
