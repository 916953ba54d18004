"""What training takes from the node's memory, and what shoal.init() keeps."""

import gc
import os
import platform
from pathlib import Path

import pytest
import torch
from backend.checks import MIB, kernel_figure
from ranks import exchange, nodes_of_ranks, on_ranks, wait_until
from torch import nn
from twins import Twins, bag

import shoal

KEEPS_NOTHING = {"SHOAL_KEEP_FREED_MIB": "0"}

x86_only = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="elsewhere torch's own allocator keeps freed memory"
)


def proportional_bytes():
    return kernel_figure("/proc/self/smaps_rollup", "Pss")


def status_bytes(name):
    return kernel_figure("/proc/self/status", name)


def node_total(key, rank, measure):
    exchange(f"ready {key}", rank)
    return sum(exchange(key, rank, measure()))


@on_ranks(2, 4)
def test_node_holds_16_bytes_a_parameter(rank, size):
    shoal.init()
    Twins(kind="AdamW").train(1)  # Pages in the code.
    before = node_total("before", rank, proportional_bytes)
    model = nn.Sequential(*(nn.Linear(1536, 1536) for _ in range(20)))
    optimizer = shoal.optim.AdamW(model.parameters())
    for turn in range(2):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        optimizer.zero_grad()
        model(torch.ones(1, 1536)).sum().backward()
        held = node_total(f"held {turn}", rank, proportional_bytes) - before
        optimizer.step()
    transient = node_total("peak", rank, lambda: status_bytes("VmHWM") - status_bytes("VmRSS"))

    nodes = len(set(nodes_of_ranks()))
    bound = (12 + 4 * nodes) * sum(p.numel() for p in model.parameters()) + size * 64 * MIB
    assert held <= bound
    assert held + transient <= bound + size * 3 * model[0].weight.nbytes


@on_ranks(2, env=KEEPS_NOTHING)
def test_deleted_optimizers_leave_nothing(rank, size):
    def resources():
        gc.collect()
        return [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]

    def train():
        model = bag(5 * MIB)()
        optimizer = shoal.optim.AdamW(model.parameters())
        model[0].sum().backward()
        optimizer.step()

    train()
    before, size_before = resources(), status_bytes("VmRSS")
    for _ in range(3):
        train()
    # A rank serves its shards until its peers have dropped their optimizers too.
    wait_until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
    assert status_bytes("VmRSS") - size_before < 20 * MIB


def kept_after_freeing(*mebibytes):
    before = status_bytes("RssAnon")
    tensors = [torch.ones(count * MIB, dtype=torch.uint8) for count in mebibytes]
    tensors.clear()
    return (status_bytes("RssAnon") - before) / MIB


@x86_only
@on_ranks(1, backend=None, env={"SHOAL_KEEP_FREED_MIB": "100"})
def test_freed_memory_is_kept_up_to_the_bound_and_reused(rank, size):
    shoal.init()
    assert kept_after_freeing(120) < 5
    assert 75 < kept_after_freeing(40, 40, 40, 40) <= 100
    before = status_bytes("RssAnon")
    reused = torch.zeros(40 * MIB, dtype=torch.uint8)
    assert status_bytes("RssAnon") - before < 5 * MIB
    assert not reused.any()


@x86_only
@on_ranks(1, backend=None, env=KEEPS_NOTHING)
def test_keeping_can_be_turned_off(rank, size):
    shoal.init()
    assert kept_after_freeing(40, 40) < 5


@x86_only
@on_ranks(2)
def test_only_init_turns_keeping_on(rank, size):
    Twins().train(1)
    assert kept_after_freeing(40) < 5
    shoal.init()
    assert kept_after_freeing(40) > 35


@on_ranks(2, env=KEEPS_NOTHING)
@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_checkpoints_give_frozen_weights_no_masters(rank, size, kind, tmp_path):
    model = bag(5, 32 * MIB, dtype=torch.bfloat16)()
    model[1].requires_grad_(False)
    optimizer = getattr(shoal.optim, kind)(model.parameters())
    model[0].sum().backward()
    optimizer.step()
    before = status_bytes("RssAnon")
    shoal.save_checkpoint(tmp_path, model, optimizer)
    shoal.load_checkpoint(tmp_path, model, optimizer)
    assert status_bytes("RssAnon") - before < 32 * MIB  # A rank's masters would be 64.
