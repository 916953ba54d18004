"""The manual's Python, on two ranks that were started as a launcher would start them."""

import json
import os
import signal
import socket
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from ranks import exchange, on_ranks, run_ranks
from samples import save_language_models
from snippets import claim, runs
from torch import nn

import shoal


def on_two_nodes(language, pattern):
    """Makes `check(snippet)` the test of each such snippet. It runs in an empty folder."""

    def decorate(check):
        @runs(language, pattern)
        def test(snippet, tmp_path):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            env |= {"SHOAL_SPLIT": "2", "HF_HUB_OFFLINE": "1"}
            job = {"name": check.__name__, "snippet": snippet, "folder": tmp_path}
            run_ranks(be_rank, 2, backend=None, env=env, nodes=[0, 0], **job)

        test.check = check
        return test

    return decorate


def be_rank(rank, size, name, snippet, folder):
    os.environ["RANK"] = str(rank)
    os.chdir(folder)
    torch.manual_seed(rank)
    globals()[name].check(snippet)


def once(prepare):
    rank = int(os.environ["RANK"])
    if rank == 0:
        prepare()
    exchange(prepare.__name__, rank)


class Model(nn.Sequential):
    """Its output is its loss."""

    def __init__(self):
        super().__init__(nn.Linear(16, 4096), nn.Tanh())
        self.lm_head = nn.Linear(4096, 16)

    def forward(self, x):
        return (super().forward(x) - x).square().mean()


def assert_ranks_agree(value):
    first, second = exchange("result", int(os.environ["RANK"]), value)
    assert first == second


def assert_trains(model, step):
    x = torch.linspace(-1, 1, 16)
    before = model(x).item()
    step(x)
    assert model(x).item() != before
    assert_ranks_agree([parameter.tolist() for parameter in model.parameters()])


def stepper(model, optimizer):
    return lambda x: (model(x).backward(), optimizer.step())


def write_config(name, **more):
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW"}, **more}

    def write():
        with open(name, "w") as file:
            json.dump(config, file)

    once(write)


def tokens():
    return [{"input_ids": row, "labels": row} for row in torch.arange(32).view(8, 4)]


@on_two_nodes("python", r'init_process_group\("shoal"\)[\s\S]*all_reduce\(x\)')
def test_the_backend(snippet):
    assert snippet.run()["x"].unique().tolist() == [2]


@on_two_nodes("python", r"shoal\.init\(backend=")
def test_init(snippet):
    snippet.run(shoal=shoal)
    assert (dist.get_backend(), dist.get_world_size()) == ("shoal", 2)


@on_two_nodes("python", r"shoal\.init\(\)\noptimizer = shoal\.optim")
def test_sharded_training(snippet):
    names = snippet.run(shoal=shoal, model=(model := Model()), loader=torch.randn(3, 2, 16))
    assert_trains(model, stepper(model, names["optimizer"]))


@on_two_nodes("python", r"loss\.backward\(\)\n +optimizer\.step")
def test_a_training_script(snippet):
    names = snippet.run()
    assert names["loss"] < 0.1
    assert_ranks_agree(names["model"].weight.tolist())


@on_two_nodes("python", "current_accelerator")
def test_training_on_the_current_device(snippet):
    names = snippet.run(shoal=shoal, torch=torch, model=(model := Model()))
    step = stepper(model, names["optimizer"])
    with torch.device(model.lm_head.weight.device):
        assert_trains(model, step)


@on_two_nodes("python", r"signal\.SIGTERM")
def test_saving_on_a_signal(snippet):
    shoal.init()
    optimizer = shoal.optim.AdamW((model := Model()).parameters())
    job = {"model": model, "optimizer": optimizer, "scheduler": None, "step": 7}
    snippet.run(shoal=shoal, signal=signal, sys=sys, **job)
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGTERM)
    assert shoal.load_checkpoint("run", model, optimizer) == {"step": 7}


@on_two_nodes("python", r"shoal\.checkpoint\.exists")
def test_checkpoints(snippet):
    from safetensors.torch import load_file

    trained, resumed = (snippet.run()["model"].state_dict() for _ in range(2))
    dist.barrier()
    torch.testing.assert_close(resumed, trained, rtol=0, atol=0)
    torch.testing.assert_close(load_file("tuned/model.safetensors"), dict(trained))


@on_two_nodes("python", r"deepspeed\.initialize")
def test_the_engine(snippet):
    engine = snippet.run()["engine"]
    assert (engine.global_steps, engine.world_size) == (16, 2)


@on_two_nodes("python", "meta_parameters")
def test_a_model_that_no_node_can_hold(snippet):
    from transformers import AutoModelForCausalLM

    once(lambda: save_language_models("folder"))
    write_config("stage3.json", zero_optimization={"stage": 3})
    saved, batch = AutoModelForCausalLM.from_pretrained("folder"), torch.arange(8)[None]
    names = snippet.run(shoal=shoal, AutoModelForCausalLM=AutoModelForCausalLM, config=saved.config)
    torch.testing.assert_close(names["engine"](batch).logits, saved(batch).logits)


@on_two_nodes("python", r"huggingface\.Trainer")
def test_the_trainer(snippet):
    from samples import language_model
    from transformers import TrainingArguments

    write_config("ds_config.json", train_micro_batch_size_per_gpu="auto")
    names = snippet.run(TrainingArguments=TrainingArguments, model=language_model(), data=tokens())
    assert names["trainer"].state.global_step == 3


@on_two_nodes("python", r'wire="float8", state="float8"')
def test_every_use_of_float8(snippet):
    model = snippet.run()["model"]
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert_ranks_agree([parameter.tolist() for parameter in model.parameters()])


@on_two_nodes("python", r"float8\.quantize")
def test_casts(snippet):
    names = snippet.run(shoal=shoal, torch=torch, x=(x := torch.rand(4, 32) + 1))
    torch.testing.assert_close(names["y"].float(), x, rtol=0.07, atol=0)


@on_two_nodes("python", r"report = shoal\.float8\.convert")
def test_float8_layers(snippet):
    report = snippet.run(shoal=shoal, model=Model())["report"]
    assert (list(report.converted), list(report.skipped)) == (["0"], ["lm_head"])


@on_two_nodes("python", r"float8\.ddp_hook")
def test_the_wire(snippet):
    shoal.init()
    model, ddp = Model(), nn.parallel.DistributedDataParallel(Model())
    x, whole, part = torch.ones(1 << 16), torch.ones(1 << 17), torch.empty(1 << 16)
    given = {"x": x, "whole": whole, "part": part, "feedback": shoal.float8.Feedback()}
    names = snippet.run(shoal=shoal, dist=dist, model=model, ddp=ddp, **given)
    assert (x.unique().tolist(), whole.unique().tolist()) == ([1], [2])
    ddp(torch.randn(16)).backward()
    assert_trains(model, stepper(model, names["optimizer"]))


@on_two_nodes("python", r'pipeline\("text-generation"')
def test_inference(snippet):
    once(save_language_models)
    names = snippet.run()
    assert names["model"].uses_decoder
    assert_ranks_agree(names["generator"]("Hello", max_new_tokens=3))


@on_two_nodes("python", r'init_inference\(name, device="cuda"')
def test_inference_on_a_simulated_device(snippet):
    from tests.accelerator import simulator

    simulator.start()
    shoal.init("shoal")
    once(lambda: save_language_models("folder"))
    snippet = replace(snippet, text=snippet.text.replace('"cuda"', f'"{simulator.NAME}"'))
    model = snippet.run(shoal=shoal, torch=torch, name="folder")["model"]
    logits = model(torch.arange(4)[None].to(simulator.NAME)).logits
    assert logits.device.type == simulator.NAME
    assert_ranks_agree(logits.tolist())


@on_two_nodes("python", "injection_policy")
def test_a_policy(snippet):
    from transformers import RobertaConfig, RobertaModel
    from transformers.models.roberta.modeling_roberta import RobertaLayer

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 8}
    model, batch = RobertaModel(RobertaConfig(**sizes)).eval(), torch.arange(8)[None]
    expected = model(batch).last_hidden_state
    split = snippet.run(shoal=shoal, model=model, RobertaLayer=RobertaLayer)["model"]
    assert split.encoder.layer[0].attention.self.num_attention_heads == 6
    torch.testing.assert_close(split(batch).last_hidden_state, expected)


@on_two_nodes("python", r"import numpy[\s\S]*from_env")
def test_arrays(snippet):
    assert set(snippet.run()["x"]) == {0.5}


@on_two_nodes("python", r"shoal\.group_stats")
def test_finding_a_straggler(snippet):
    assert snippet.run()["stats"].straggler == 1


@runs("python", "@on_ranks")
def test_the_example_of_a_test(snippet):
    run_ranks(be_rank_of_a_test, 3, snippet=snippet)


def be_rank_of_a_test(rank, size, snippet):
    snippet.run(on_ranks=on_ranks, torch=torch, dist=dist)["test_sum"].__wrapped__(rank, size)


# tests/with_paddle/test_paddle.py runs it, in the suite `paddle`.
UNDER_PADDLE = claim("python", "import paddle")
