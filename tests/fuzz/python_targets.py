"""Usage: python_targets.py TARGET CORPUS [LIBFUZZER OPTIONS]. The atheris targets and their seeds.

A target catches the errors that its parser promises. Any other is a finding.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import sys
import types
from pathlib import Path
from unittest import mock

import atheris
import torch
import xxhash
import yaml
from safetensors.torch import save_file

import shoal
from shoal import _settings
from shoal._command import CommandError
from shoal._document import ConfigError
from shoal.bench import command as bench
from shoal.bench.sizes import format_size, parse_size
from shoal.checkpoint import CheckpointError, _index
from shoal.checkpoint._errors import Fault
from shoal.engine import _pretrained
from shoal.engine._config import read_config
from shoal.inference import _options
from shoal.inference import command as generate
from shoal.launch.job import command as job
from shoal.launch.run import command as run


def written(name, content):
    path = Path(name)
    path.unlink(missing_ok=True)  # Some file systems flush a file that is overwritten.
    path.write_bytes(content)
    return path


@contextlib.contextmanager
def refusal(kind):
    """An error that was meant, unlike one that some inner call happens to raise."""
    try:
        yield
    except kind as error:
        if not str(error).startswith("shoal: "):
            raise


def settings():
    def target(data):
        value = os.fsdecode(data.replace(b"\0", b""))
        with mock.patch.dict(os.environ, SHOAL_KEEP_FREED_MIB=value), refusal(ValueError):
            assert 0 <= _settings.keep_freed_bytes() < 2**63
        with contextlib.suppress(argparse.ArgumentTypeError):
            size = parse_size(value)
            assert size > 0
            if size < 10**15:
                assert parse_size(format_size(size).replace(",", "")) == size

    return target, [b"1024", b" 0 ", b"1.5MiB", b"4 K", b"16gb"]


def command_line():
    """Options are only parsed. A manifest is also printed, and must keep the command's words."""
    commands = {"bench": bench, "generate": generate, "job": job, "run": run}
    parsers = {name: argparse.ArgumentParser() for name in commands}
    for name, parser in parsers.items():
        commands[name].add_options(parser)
        parser.error = parser.print_help = mock.Mock(side_effect=SystemExit)

    def target(data):
        name, *words = os.fsdecode(data.replace(b"\0", b"")).split(" ")
        with contextlib.suppress(SystemExit, CommandError):
            options = parsers.get(name, parsers["run"]).parse_args(words)
            if name == "job":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    job.run(options)
                *_, manifest = yaml.load_all(output.getvalue(), yaml.CSafeLoader)
                assert manifest["metadata"]["name"] == options.name
                if options.kind == "pytorchjob":
                    assert json.dumps(words[-1].replace("$", "$$")) in json.dumps(manifest)
        for parser in parsers.values():
            parser.error.reset_mock()

    manifest = (
        "job --kind {} --image a/b:1 --nodes 2 --cpu 500m --memory 4Gi --accelerator nvidia=8 "
        "--rdma rdma/hca --checkpoint-volume claim:/data --env A=b -- train.py --lr 1e-3"
    )
    return target, [
        b"bench -n 4 -c all_reduce,broadcast -s 64,4K,1MiB -d bfloat16 --seconds 0.5",
        b"run -n 2 --nnodes 1:4 --node-rank 0 --max-restarts 3 --timeout 60 train.py",
        b"generate model prompt -n 2",
        *(manifest.format(kind).encode() for kind in ("pytorchjob", "mpijob", "trainjob")),
    ]


def deepspeed_config():
    def target(data):
        with refusal(ConfigError):
            config = read_config(written("config.json", data), 2, auto={"train_batch_size": 8})
            assert config["train_micro_batch_size_per_gpu"] >= 1

    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.99], "eps": 1e-8}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "none"}},
        "bfloat16": {"enabled": True},
        "torch_autocast": {"enabled": False, "dtype": "bfloat16"},
    }
    loose = b"// note\ntrain_batch_size: 4, /* b */\nfp16: {enabled: true,}\n_c: '''\nx\n'''\n"
    return target, [json.dumps(config).encode(), json.dumps(config).encode("utf-16"), loose]


def inference_config():
    def target(data):
        with refusal(ValueError):
            _options.parse(written("config.json", data), {})

    config = {
        "dtype": "fp16",
        "tensor_parallel": {"enabled": True, "tp_size": 2},
        "weights": "int8",
    }
    return target, [json.dumps(config).encode(), b'{"checkpoint": "a", "mp_size": 1}']


def pretrained_index():
    save_file({"weight": torch.ones(1, 1)}, "a.safetensors")

    def target(data):
        # Shards are looked for in this folder alone.
        if b"/" not in data and b"\\u" not in data:
            written("model.safetensors.index.json", data)
            with refusal((ValueError, CheckpointError)):
                _pretrained.Pretrained(Path(), torch.nn.Linear(1, 1, bias=False), mock.Mock())

    return target, [b'{"metadata": {}, "weight_map": {"weight": "a.safetensors"}}']


def checkpoint_index():
    """An input gets a right checksum. If it is then refused, the weights must be as they were."""
    folder, model = Path("checkpoint"), torch.nn.Linear(2, 2)
    optimizer = shoal.optim.AdamW(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"set": {1}, "bytes": b"a", "pair": (torch.ones(2), torch.int8), "nan": float("nan")}
    shoal.save_checkpoint(folder, model, optimizer, state=state)
    head, _, seed = (folder / _index.NAME).read_bytes().partition(b"\n")

    def target(data):
        written(folder / _index.NAME, data)
        with contextlib.suppress(Fault):
            _index.read(folder)

        sums = (xxhash.xxh3_64_hexdigest(rest).encode() for rest in (seed, data))
        written(folder / _index.NAME, head.replace(*sums) + b"\n" + data)
        model.weight.data.fill_(7)
        try:
            shoal.load_checkpoint(folder, model)
        except CheckpointError:
            assert model.weight.eq(7).all()

    return target, [seed, head + b"\n" + seed]


if __name__ == "__main__":
    torch.set_num_threads(1)
    target, seeds = globals()[sys.argv.pop(1)]()
    for number, seed in enumerate(seeds):
        Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
    # Importing torch has imported Shoal, so it is too late for atheris's import hook.
    for item in gc.get_objects():
        is_function = type(item) is types.FunctionType and "<locals>" not in item.__qualname__
        if is_function and str(item.__module__).startswith(("shoal", "hjson")):
            atheris.instrument_func(item)
    gc.freeze()
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
