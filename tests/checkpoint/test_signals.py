"""A handler that saves leaves a whole checkpoint, wherever the signal finds each rank."""

import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks

import shoal
import shoal.optim

PLACES = ("forward", "backward", "step", "all_reduce")


def make_alone():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 600), torch.nn.Linear(600, 600)).double()


def make():
    model = make_alone()
    return model, shoal.optim.AdamW(model.parameters())


def train(model, optimizer, steps, reach=lambda step, place: None):
    for step in steps:
        reach(step, "forward")
        middle = model[0](torch.full((4,), dist.get_rank() + step).double())
        middle.register_hook(lambda _, step=step: reach(step, "backward"))
        model[1](middle).square().mean().backward()
        reach(step, "step")
        optimizer.step()
        optimizer.zero_grad()
        reach(step, "all_reduce")
        dist.all_reduce(torch.ones(1))


def run_signalled(rank, number, place):
    """The last rank stays at `place` until its signal comes. The others go on until they wait."""
    timer = threading.Timer(0.4, os.kill, (os.getpid(), number))

    def reach(step, at):
        if (step, at) == (1, "forward"):
            timer.start()
        if (step, at) == (1, place) and rank == dist.get_world_size() - 1:
            timer.join()

    return reach


def assert_resumes(folder, expected):
    model, optimizer = make()
    shoal.load_checkpoint(folder, model, optimizer)
    train(model, optimizer, range(optimizer._steps[0], 3))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("route", ["host", "device", "two nodes"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_handler_saves_and_training_goes_on(number, route, tmp_path):
    env = {"SHOAL_SPLIT": "2", "SHOAL_INTERFACES": "lo"} if route == "two nodes" else {}
    run_ranks(save_in_a_handler, 2, env=env, number=number, route=route, tmp_path=tmp_path)


def save_in_a_handler(rank, size, number, route, tmp_path):
    shoal.optim._parameters.is_host = lambda _: route != "device"
    expected, optimizer = make()
    train(expected, optimizer, range(3))
    for place in PLACES:
        model, optimizer = make()
        folder = tmp_path / place
        signal.signal(number, lambda *_, it=(folder, model, optimizer): shoal.save_checkpoint(*it))
        train(model, optimizer, range(3), run_signalled(rank, number, place))
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        assert_resumes(folder, expected)


@pytest.mark.parametrize("place", PLACES)
@on_ranks(3)
def test_saving_after_ctrl_c(rank, size, place, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    spare = dist.new_group()
    model, optimizer = make()
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, range(3), run_signalled(rank, signal.SIGINT, place))
    shoal.save_checkpoint(tmp_path, model, optimizer)

    saved, expected = make_alone(), make_alone()
    shoal.load_checkpoint(tmp_path, saved)
    reference = torch.optim.AdamW(expected.parameters())
    for step in range(2 if place == "all_reduce" else 1):
        reference.zero_grad()
        expected(
            torch.arange(step, step + size).double()[:, None].expand(-1, 4)
        ).square().mean().backward()
        reference.step()
    torch.testing.assert_close(saved.state_dict(), expected.state_dict())
    dist.barrier(spare)


@pytest.mark.parametrize("library", ["shoal", "gloo"])
@on_ranks(2)
def test_a_step_beside_a_save_is_an_error_within_seconds(rank, size, library, tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = shoal.optim.SGD(model.parameters(), process_group=dist.new_group(backend=library))
    model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="checkpoints"):
        shoal.save_checkpoint(tmp_path, model, optimizer) if rank else optimizer.step()
