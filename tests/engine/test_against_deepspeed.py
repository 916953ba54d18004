"""One script, run with DeepSpeed and with Shoal."""

import argparse
import importlib.util
import json
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from clearing import cases, counted
from deepspeed_script import MICRO_BATCH, Model, batch, config_for
from ranks import run_ranks

from benchmarks.deepspeed_peer import start_deepspeed

pytestmark = pytest.mark.long(suite="deepspeed")

STEPS = 50

SCHEDULES = {
    "WarmupLR": {"warmup_min_lr": 1e-3, "warmup_max_lr": 0.01, "warmup_num_steps": 12},
    "WarmupDecayLR": {
        "warmup_max_lr": 0.02,
        "warmup_num_steps": 7,
        "warmup_type": "linear",
        "total_num_steps": 45,
    },
    "WarmupCosineLR": {"warmup_min_ratio": 0.1, "warmup_num_steps": 9, "total_num_steps": 45},
}

_ONLY_DEFAULTS = {"train_batch_size": 2 * MICRO_BATCH, "optimizer": {"type": "AdamW"}}
_L2 = {"type": "Adam", "params": {"lr": 0.01, "weight_decay": 0.1, "adam_w_mode": False}}
_SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}}

# Each config, and how far the losses may be apart.
CASES = {
    **{
        f"stage{stage}-{kind}": (
            config_for(stage, 3, scheduler={"type": kind, "params": params}),
            1e-5,
        )
        for stage in range(4)
        for kind, params in SCHEDULES.items()
    },
    "defaults": (_ONLY_DEFAULTS, 1e-5),
    "adam-l2": (config_for(1, optimizer=_L2), 1e-5),
    "sgd": (config_for(0, optimizer=_SGD, gradient_clipping=0), 1e-5),
    "rmsprop": (config_for(0, optimizer={"type": "RMSprop", "params": {"lr": 0.003}}), 1e-5),
    "stage2-bf16": (config_for(2, bf16={"enabled": True}), 2e-2),
    "stage3-bf16": (config_for(3, bf16={"enabled": True}), 2e-2),
}


def script(deepspeed, config_file):
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(config_file)])
    deepspeed.init_distributed()
    model = Model(seed=torch.distributed.get_rank())
    engine, _, loader, _ = deepspeed.initialize(
        args=args,
        model=model,
        model_parameters=[p for p in model.parameters() if p.requires_grad],
        training_data=torch.utils.data.TensorDataset(torch.cat([batch(i, 0) for i in range(99)])),
        collate_fn=lambda samples: torch.stack([tokens for (tokens,) in samples]),
    )
    record = {"losses": [], "rates": [], "boundaries": [], "norms": []}
    while True:
        for tokens in loader:
            loss = engine(tokens.to(engine.device))
            engine.backward(loss)
            is_boundary = engine.is_gradient_accumulation_boundary()
            record["losses"].append(loss.item())
            record["rates"].append(engine.get_lr()[0])
            record["boundaries"].append((is_boundary, engine.global_steps, engine.global_samples))
            engine.step()
            if is_boundary and engine.gradient_clipping():
                record["norms"].append(float(engine.get_global_grad_norm()))
            if engine.global_steps == STEPS:
                return record


def run_cases(rank, size, library, folder, names):
    multiprocessing.set_start_method("fork", force=True)  # For DeepSpeed's loader.
    deepspeed = start_deepspeed() if library == "deepspeed" else __import__(library)
    return {name: script(deepspeed, folder / f"{name}.json") for name in names}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    folder = tmp_path_factory.mktemp("configs")
    for name, (config, _) in CASES.items():
        (folder / f"{name}.json").write_text(json.dumps(config))

    def run(library, backend, nodes):
        # DeepSpeed compiles its kernels on first use.
        options = {"backend": backend, "nodes": nodes, "timeout": 900, "limit": 900}
        return run_ranks(run_cases, 2, library=library, folder=folder, names=list(CASES), **options)

    return {
        "deepspeed": run("deepspeed", "gloo", [0, 0]),
        "one node": run("shoal", "shoal", [0, 0]),
        "two nodes": run("shoal", "shoal", [0, 1]),
    }


@pytest.mark.parametrize("layout", ["one node", "two nodes"])
@pytest.mark.parametrize("name", CASES)
def test_the_same_script_gives_the_same_numbers(records, name, layout):
    tolerance = CASES[name][1]
    for our_rank, their_rank in zip(records[layout], records["deepspeed"], strict=True):
        ours, theirs = our_rank[name], their_rank[name]
        apart = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
        print(f"{name} on {layout}: the losses are at most {apart:.1e} apart")
        assert ours["boundaries"] == theirs["boundaries"]
        assert ours["rates"] == pytest.approx(theirs["rates"], rel=1e-12, abs=0)
        assert apart < tolerance
        assert ours["norms"] == pytest.approx(theirs["norms"], rel=10 * tolerance)
        assert sum(ours["losses"][-10:]) < sum(ours["losses"][:10])
        if name.startswith("stage"):
            assert max(ours["norms"]) > CASES[name][0]["gradient_clipping"]


def run_clearing(rank, size):
    deepspeed = start_deepspeed()
    return [
        (program, stage, expected, got)
        for program, stage, expected in cases()
        if (got := counted(deepspeed, program, stage)) != expected
    ]


def test_the_table_of_what_zero_grad_clears_is_deepspeeds():
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")
    assert run_ranks(run_clearing, 1, backend="gloo", limit=900) == [[]]


@pytest.mark.skipif(not os.environ.get("CONFIGS"), reason="CONFIGS names no folder of configs")
def test_each_real_config_trains_or_is_refused(run_script):
    assert run_script(Path(__file__).with_name("real_configs.py"), os.environ["CONFIGS"]) == 0
