"""The libraries still call the private methods that Shoal overrides, and heed its flags."""

import inspect
import os
import re
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
from ranks import on_ranks
from torch import nn

from shoal._compat import fsdp, modules, optimizers, tensors


def recording(base):
    """A subclass, and the overridable methods that the library has not yet called on it."""
    uncalled = set(re.findall(r"(\w+) = overridable\(", inspect.getsource(base)))
    assert uncalled

    def recorder(name):
        def method(self, *arguments, **named):
            uncalled.discard(name)
            return getattr(base, name)(self, *arguments, **named)

        return method

    return type("Recording", (base,), {name: recorder(name) for name in uncalled}), uncalled


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=7, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize(
    "convert", [lambda it: it.to(torch.float64), lambda it: it.to_empty(device="cpu")]
)
def test_module(convert):
    kind, uncalled = recording(modules.ConvertibleModule)
    convert(nn.Sequential(kind()))
    assert not uncalled


def test_trainer(tmp_path):
    from transformers import TrainingArguments

    from shoal._compat.trainer import TrainerBase

    kind, uncalled = recording(TrainerBase)
    steps = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "eval_strategy": "steps"}
    args = TrainingArguments(tmp_path, use_cpu=True, load_best_model_at_end=True, **steps)
    data = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
    trainer = kind(llama(), args, train_dataset=data, eval_dataset=data)
    trainer.train()
    first = trainer.lr_scheduler
    assert trainer._owns_scheduler
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert trainer.lr_scheduler is not first
    assert not uncalled


def test_agent(tmp_path):
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs

    from shoal._compat.elastic import AgentBase
    from shoal._library import core
    from shoal.launch.run.nodes import Nodes

    node = core.Launch()
    node.size = 1
    rendezvous = Nodes(node, timedelta(seconds=60))
    spec = WorkerSpec(
        role="default",
        local_world_size=1,
        rdzv_handler=rendezvous,
        entrypoint="/bin/sh",
        args=("-c", "test $TORCHELASTIC_RESTART_COUNT = 1"),
        max_restarts=1,
    )
    kind, uncalled = recording(AgentBase)
    agent = kind(spec, DefaultLogsSpecs(log_dir=str(tmp_path)))
    try:
        # The agent would install its own handlers in this process for good.
        with mock.patch("signal.signal"), mock.patch.dict(os.environ):
            assert not agent.run().is_failed()
    finally:
        rendezvous.shutdown()
    assert not uncalled
    assert agent.remaining_restarts == 0
    assert agent.store is agent.get_worker_group().store
    assert agent.processes.pids() == {0: agent.get_worker_group().workers[0].id}


def test_stopping_criteria():
    from transformers import MaxLengthCriteria, StoppingCriteriaList

    from shoal._compat.pretrained import wrap_stopping_criteria

    model = llama()
    model.generation_config.eos_token_id = None
    wrap_stopping_criteria(
        model, lambda given: StoppingCriteriaList([*given, MaxLengthCriteria(3)])
    )
    assert model.generate(torch.tensor([[1]]), max_new_tokens=9).shape == (1, 3)


@pytest.mark.parametrize("is_patched", [False, True])
@on_ranks(2)
def test_fsdp_reduces_a_parameter_that_one_rank_leaves_out(rank, size, is_patched):
    from torch.distributed.fsdp import fully_shard

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList([torch.ones(2), torch.ones(2)])

        def forward(self, x):
            return (self.weights[rank] * x).sum()

    model = fully_shard(Model(), mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    if is_patched:  # As on older releases of torch.
        fsdp._patch_post_backward(model._get_fsdp_state()._fsdp_param_group)
    else:
        fsdp.reduce_all_gradients(model)
    assert not fsdp.may_have_been_gathered(model)
    model(torch.ones(2)).backward()
    assert fsdp.may_have_been_gathered(model)
    assert [it.grad.full_tensor().tolist() for it in model.weights] == [[0.5, 0.5]] * 2


def test_accelerate_leaves_a_prepared_optimizer_alone():
    from accelerate import Accelerator

    optimizer = optimizers.PreparedOptimizer([nn.Parameter(torch.ones(1))], {})
    assert Accelerator(cpu=True).prepare(optimizer) is optimizer


def test_a_scheduler_takes_a_marked_optimizer_to_have_stepped():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizers.mark_as_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert caught == []


def test_the_compiler_calls_a_constant_function_and_does_not_trace_it():
    def untraceable():
        torch._dynamo.graph_break()
        return 2

    tensors.assume_constant_result(untraceable)
    compiled = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)).item() == 2
