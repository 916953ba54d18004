"""Checkpoints across stages and layouts, exported models, and models filled from safetensors."""

import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backend.checks import MIB, kernel_figure
from deepspeed_script import Model, assert_close, config_for, notices, train, weights
from ranks import on_ranks, run_ranks
from safetensors.torch import load_file, save_file
from torch import nn

import shoal
from shoal.checkpoint import CheckpointError
from shoal.engine import meta_parameters

SCHEDULE = {
    "type": "WarmupDecayLR",
    "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 2, "total_num_steps": 9},
}
KINDS = {
    "float32": {},
    "float16": {"fp16": {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2}},
    "unsharded": {"bf16": {"enabled": True}, "optimizer": {"type": "RMSprop"}},
}


def start(stage, kind="float32", seed=0, model=None, **options):
    model = model or Model(seed)
    trained = [p for p in model.parameters() if p.requires_grad]
    config = config_for(stage, scheduler=SCHEDULE, **KINDS[kind])
    return shoal.initialize(model=model, model_parameters=trained, config=config, **options)[0]


def summary(engine):
    counts = engine.global_steps, engine.micro_steps, engine.global_samples
    return weights(engine.module), counts, engine.get_lr(), engine.optimizer.loss_scale


def save_each(rank, size, folder):
    results = {}
    for stage, kind in itertools.product((0, 3), KINDS):
        engine = start(stage, kind)
        train(engine, 3)
        assert engine.save_checkpoint(folder / f"{stage}-{kind}", client_state={"epoch": 7})
        saved = summary(engine)
        train(engine, 2)
        results[f"{stage}-{kind}"] = saved, summary(engine)

        assert engine.save_16bit_model(folder)
        engine.save_16bit_model(folder, "model.safetensors")
        for state in (
            torch.load(folder / "pytorch_model.bin"),
            load_file(folder / "model.safetensors"),
        ):
            torch.testing.assert_close(state, weights(engine.module), rtol=0, atol=0)
        engine.save_16bit_model(folder, "trained.bin", exclude_frozen_parameters=True)
        assert state.keys() - torch.load(folder / "trained.bin").keys() == {"blocks.0.down.bias"}
    return results


def resume_each(rank, size, folder, results, stages):
    for stage, (name, (saved, later)) in itertools.product(stages, results.items()):
        kind = name.partition("-")[2]
        engine = start(stage, kind, seed=1)
        path, state = engine.load_checkpoint(folder / name)
        assert (path, state) == (str(folder / name / "global_step3"), {"epoch": 7})
        torch.testing.assert_close(summary(engine), saved, rtol=0, atol=0)
        if size == 2:
            train(engine, 2)
            tolerance = 1e-6 if kind == "float32" else 2e-2
            torch.testing.assert_close(summary(engine), later, rtol=0, atol=tolerance)


def test_checkpoints_move_between_stages_and_layouts(tmp_path):
    results = run_ranks(save_each, 2, nodes=[0, 1], folder=tmp_path)[0]
    for nodes, stages in [([0, 0], [1, 3]), ([0, 1], [2, 3]), ([0, 1, 2], [3])]:
        run_ranks(
            resume_each, len(nodes), nodes=nodes, folder=tmp_path, results=results, stages=stages
        )


@on_ranks(2)
def test_state_that_does_not_fit_an_unsharded_optimizer_changes_nothing(rank, size, tmp_path):
    def start_with(make):
        config = config_for(1, scheduler=SCHEDULE, bf16={"enabled": True})
        return shoal.initialize(model=Model(1), optimizer=make, config=config)[0]

    engine = start(1, "unsharded")
    train(engine, 3)
    torch.manual_seed(rank)
    engine.save_checkpoint(tmp_path, "unsharded")
    drawn = torch.rand(1)
    start_with(torch.optim.AdamW).save_checkpoint(tmp_path, "sharded")
    for tag, make, text in [
        ("sharded", torch.optim.RMSprop, "no state for RMSprop"),
        ("unsharded", torch.optim.Adagrad, "of RMSprop, and the optimizer is Adagrad"),
        ("unsharded", lambda given: torch.optim.RMSprop(given[:3]), "other parameters"),
    ]:
        other = start_with(make)
        before = summary(other)
        with pytest.raises(CheckpointError, match=text):
            other.load_checkpoint(tmp_path, tag)
        torch.testing.assert_close(summary(other), before, rtol=0, atol=0)
    engine.load_checkpoint(tmp_path, "unsharded")
    assert torch.rand(1) == drawn


@on_ranks(2)
def test_tags_and_partial_loads(rank, size, tmp_path):
    engine = start(3)
    with notices() as lines:
        assert engine.load_checkpoint(tmp_path) == (None, None)
    assert len(lines) == (rank == 0)
    train(engine, 3)
    engine.save_checkpoint(tmp_path, 100, {"loss": 0.5})
    at_100 = summary(engine)
    train(engine, 1)
    engine.save_checkpoint(tmp_path, "best one", save_latest=False)
    assert (tmp_path / "latest").read_text() == "100"

    for options, steps, rate in [
        ({"load_module_only": True}, 0, [0]),
        ({"load_optimizer_states": False}, 3, at_100[2]),
    ]:
        fresh = start(3, seed=1)
        assert fresh.load_checkpoint(tmp_path, **options)[1] == {"loss": 0.5}
        assert (fresh.global_steps, fresh.get_lr(), set(fresh.optimizer._steps)) == (
            steps,
            rate,
            {0},
        )
        torch.testing.assert_close(weights(fresh.module), at_100[0])
        train(fresh, 1)
    fresh.load_checkpoint(tmp_path, "best one")
    assert_close(fresh, engine, 0)

    (tmp_path / "theirs").mkdir(exist_ok=True)
    (tmp_path / "theirs" / "mp_rank_00_model_states.pt").touch()
    other = shoal.initialize(model=Model(), config=config_for(1, optimizer={"type": "Adamax"}))[0]
    for call, message in [
        (lambda: engine.save_checkpoint(tmp_path, rank), "'0' on rank 0, but '1' on rank 1"),
        (lambda: engine.save_checkpoint(tmp_path, "../up"), "cannot be a tag"),
        (lambda: engine.save_checkpoint(tmp_path, "latest"), "cannot be a tag"),
        (lambda: engine.save_checkpoint(tmp_path, "new", {"x": object()}), "holds no pickles"),
        (lambda: other.save_checkpoint(tmp_path, "new", {"x": object()}), "holds no pickles"),
        (lambda: engine.load_checkpoint(tmp_path, "absent"), "absent"),
        (lambda: engine.load_checkpoint(tmp_path, "theirs"), "saved by DeepSpeed"),
        (lambda: other.load_checkpoint(tmp_path), "no state for Adamax"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    assert (tmp_path / "latest").read_text() == "100"


def fill_from(rank, size, folder):
    for stage, kind in [(2, "float32"), (3, "float32"), (3, "unsharded")]:
        reference = start(stage, kind, seed=5)
        train(reference, 2)
        for building in (meta_parameters, lambda: torch.device("meta")):
            with building():
                model = Model()
            assert model.head.weight.is_meta
            engine = start(stage, kind, model=model, weights=folder)
            train(engine, 2)
            assert_close(engine, reference, 0)

    def refused(message, change, path=folder):
        with meta_parameters():
            model = Model()
        change(model)
        with pytest.raises((CheckpointError, ValueError), match=message):
            start(3, model=model, weights=path)

    unsaved = torch.ones(1, device="meta")
    refused("meta device. Pass weights=", id, None)
    refused("absent", id, folder / "absent")
    refused('they lack "blocks', id, folder / "a.safetensors")
    refused('"head.weight" has the shape', lambda m: setattr(m, "head", nn.Linear(1, 1)))
    refused('buffers "table"', lambda m: m.register_buffer("table", unsaved, persistent=False))


@pytest.mark.parametrize("nodes", [[0, 0], [0, 1]], ids=str)
def test_a_model_on_the_meta_device_is_filled_from_safetensors(tmp_path, nodes):
    state = Model(seed=5).state_dict()
    del state["embedding.weight"]  # A tied weight is stored under any one of its names.
    files = {name: "b.safetensors" if "blocks" in name else "a.safetensors" for name in state}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    run_ranks(fill_from, 2, nodes=nodes, folder=tmp_path)


LAYERS, WIDTH = 24, 1024
WEIGHT_BYTES = 4 * LAYERS * WIDTH**2


def stack(width):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))


def peaks(rank, size, file):
    """The growth of this rank's peak memory once the model is loaded, and once it has trained."""

    def run(model, width, **options):
        engine, *_ = shoal.initialize(model=model, config=config_for(3, 1), **options)
        yield kernel_figure("/proc/self/status", "VmHWM")
        for _ in range(2):
            engine.backward(engine(torch.ones(width)).sum())
            engine.step()
        yield kernel_figure("/proc/self/status", "VmHWM")

    list(run(stack(8), 8))  # Pays for pages of code.
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before = kernel_figure("/proc/self/status", "VmHWM")
    with meta_parameters():
        model = stack(WIDTH)
    return [peak - before for peak in run(model, WIDTH, weights=file)]


def test_a_nodes_memory_falls_with_the_number_of_nodes_at_stage_3(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({f"{i}.weight": torch.eye(WIDTH) for i in range(LAYERS)}, file)
    trained = []
    for nodes in (1, 2, 4):
        by_node = run_ranks(peaks, nodes, nodes=list(range(nodes)), file=file)
        loaded, peak = map(max, zip(*by_node, strict=True))
        print(f"{nodes} nodes: {loaded / MIB:.0f} MiB once loaded, {peak / MIB:.0f} in training")
        assert loaded < WEIGHT_BYTES / nodes + 24 * MIB
        trained.append(peak)
    assert trained[0] > 3.5 * WEIGHT_BYTES
    assert trained[1] < 0.7 * trained[0] and trained[2] < 0.7 * trained[1]
