"""A checkpoint is of one whole update, wherever in the engine a signal finds the rank."""

import contextlib
import itertools
import signal
import sys
from unittest import mock

import torch
from deepspeed_script import Model, assert_close, config_for, train
from ranks import on_ranks
from torch import nn

import shoal

SCHEDULE = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}


def start():
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.bias)
    optimizer = {"type": "SGD", "params": {"lr": 1}}
    config = config_for(2, 1, optimizer=optimizer, scheduler=SCHEDULE, gradient_clipping=0)
    return shoal.initialize(model=model, config=config)[0]


def step_with_signal(engine, line):
    """Signals before the given line that the engine or the scheduler runs, if it gets that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("engine/_engine.py", "optim/lr_scheduler.py")):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    engine.backward(-engine(torch.zeros(1)).sum())
    sys.settrace(trace)
    try:
        engine.step()
    finally:
        sys.settrace(None)


def summary(engine):
    rate = engine.optimizer.param_groups[0]["lr"]
    return engine.bias.item(), engine.global_steps, engine.lr_scheduler.last_epoch, rate


@on_ranks(1)
def test_a_signal_at_each_line_of_a_step(rank, size, tmp_path):
    before, after, saved = (0, 0, 0, 1), (1, 1, 1, 0.5), []

    def save(*_):
        record = lambda *_, **__: saved.append(summary(engine))  # noqa: E731
        with mock.patch("shoal.engine._checkpoints.save_on", record):
            engine.save_checkpoint(tmp_path, save_latest=False)

    for line in itertools.count():
        engine = start()
        signal.signal(signal.SIGINT, save)
        step_with_signal(engine, line)
        assert summary(engine) == after, line
        if len(saved) == 2 * line:
            break
        engine = start()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with contextlib.suppress(KeyboardInterrupt):
            step_with_signal(engine, line)
        save()
    assert set(saved) == {before, after}


@on_ranks(2, nodes=[0, 1])
def test_a_save_in_the_middle_of_forward_leaves_the_gathered_weights(rank, size, tmp_path):
    plain, engine, resumed = (
        shoal.initialize(model=Model(seed), config=config_for(3, 1))[0] for seed in (0, 0, 1)
    )
    train(plain, 2)
    train(engine, 1)
    # The ranks are in different layers of one block, with no collective between the two.
    layer = engine.blocks[0].up if rank else engine.blocks[0].down
    layer.register_forward_pre_hook(lambda *_: engine.save_checkpoint(tmp_path) and None)
    train(engine, 1)
    resumed.load_checkpoint(tmp_path)
    train(resumed, 1)
    assert_close(engine, plain, 0)
    assert_close(resumed, plain, 0)
