"""Each zero_grad() clears what DeepSpeed's does. The long suite checks the table against it."""

import copy
import gc
import pickle

import pytest
import torch
from clearing import cases, counted
from deepspeed_script import Model, batch, config_for
from ranks import on_ranks, run_ranks

import shoal


class Unsharded(torch.optim.SGD):
    pass


def run_cases(rank, size, stages):
    for program, stage, expected in cases():
        for kind in (torch.optim.SGD, Unsharded) if stage in stages else ():
            assert counted(shoal, program, stage, kind) == expected, (program, stage, kind)


@pytest.mark.parametrize(
    ("nodes", "stages"), [([0], range(4)), ([0, 0], [1, 2]), ([0, 1], [0, 3])], ids=str
)
def test_which_micro_batches_count(nodes, stages):
    run_ranks(run_cases, len(nodes), nodes=nodes, stages=stages)


@on_ranks(1)
def test_stage_1_with_another_type_for_accumulation(rank, size):
    keys = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
    assert counted(shoal, "mfb.mfb.mfb.", 1, **keys) == "111"
    assert counted(shoal, "ofb.ofb.ofb.", 1, **keys) == "001"


@on_ranks(1)
def test_a_copy_of_the_model_and_one_that_outlives_its_engine_clear_as_usual(rank, size):
    model = Model()
    engine = shoal.initialize(model=model, config=config_for(2))[0]
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    del engine
    gc.collect()
    for each in (*copies, model):
        each(batch(0, 0)).backward()
        each.zero_grad()
        assert all(parameter.grad is None for parameter in each.parameters())
