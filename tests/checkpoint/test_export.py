"""export_model, and the checkpoints that earlier versions wrote."""

import os
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from safetensors.torch import load_file
from saved_runs import Awkward, assert_same, shard_files, trained, weights
from torch import nn

import shoal
from shoal.checkpoint import CheckpointError


def train_and_save(rank, size, folder):
    model, optimizer = trained()
    shoal.save_checkpoint(folder, model, optimizer)
    return weights(model)


def test_an_export_loads_strictly_with_tied_frozen_and_buffers(tmp_path):
    expected = run_ranks(train_and_save, 3, folder=tmp_path / "run")[0]
    path = shoal.export_model(tmp_path / "run", tmp_path / "out" / "weights.safetensors")
    assert os.listdir(tmp_path / "out") == [path.name] == ["weights.safetensors"]
    model = Awkward(1)
    del model.counting
    model.load_state_dict(load_file(path), strict=True)
    assert_same(weights(model), expected)


def test_a_damaged_checkpoint_does_not_replace_an_export(tmp_path):
    train_and_save(0, 1, tmp_path)
    before = shoal.export_model(tmp_path, tmp_path).read_bytes()
    shard_files(tmp_path)[0].unlink()
    with pytest.raises(CheckpointError, match=r"cannot export .* is missing"):
        shoal.export_model(tmp_path, tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_from_pretrained_opens_an_export_with_tied_weights(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model, tokens = GPT2LMHeadModel(config), torch.randint(50, (2, 8))
    optimizer = shoal.optim.AdamW(model.parameters())
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    shoal.save_checkpoint(tmp_path / "run", model, optimizer)
    shoal.export_model(tmp_path / "run", tmp_path / "model")
    config.save_pretrained(tmp_path / "model")

    loaded, report = GPT2LMHeadModel.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(weights(loaded), weights(model))


def test_version_1_stays_readable():
    """Three ranks saved it after one step. Never save it again: add a folder for a new version."""
    model = nn.Sequential(nn.Conv2d(5, 7, (2, 3)), nn.BatchNorm1d(2), nn.Linear(1, 7)).bfloat16()
    model[2].bias = model[0].bias
    optimizer = shoal.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    folder = Path(__file__).with_name("version-1")
    with torch.random.fork_rng(devices=[]):
        state = shoal.load_checkpoint(folder, model, optimizer, scheduler)
        assert torch.initial_seed() == 40

    assert repr(state) == (
        "{'step': 1, (2, 3): [inf, b'ab', {4}, None], 'mask': tensor([ True, False]), "
        "'best': np.float64(0.5), 'order': array([2, 0, 1])}"
    )
    gradient = torch.arange(1.0, 211).view(7, 5, 2, 3)
    master = gradient - 0.25
    saved = optimizer.state_dict()["state"]
    assert set(saved) == {0}
    expected = {"master": master, "exp_avg": gradient / 2, "exp_avg_sq": gradient**2 / 4}
    torch.testing.assert_close(saved[0], {"step": torch.tensor(1.0), **expected})
    assert_same(model[0].weight, saved[0]["master"].bfloat16())
    assert model[2].bias.tolist() == list(range(7))
    assert model[1].num_batches_tracked == 5
    assert (optimizer.param_groups[0]["lr"], scheduler.milestones) == (0.125, {1: 1, 3: 1})
