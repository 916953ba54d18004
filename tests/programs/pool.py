"""Ranks that run one program after another, and are started again only after a failure."""

import gc
import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import traceback
import warnings
from contextlib import nullcontext, suppress
from multiprocessing import connection
from pathlib import Path

import numpy as np
import pytest
from accelerator import simulator
from programs.on_shoal import OnEngine, OnOptimizer
from programs.reference import emulate
from ranks import init_group, run_ranks

_TIMEOUT = 20
_TOLERANCES = {"float64": 1e-8, "float32": 2e-4, "bfloat16": 0.08}


class Pool:
    """`script` is the class that runs programs. Each rank runs inside the context `fault()`."""

    def __init__(self, layout, script=None, fault=nullcontext):
        self.layout, self.count = layout, 0
        self._script = script or (OnOptimizer if layout.stage is None else OnEngine)
        self._fault, self._thread = fault, None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="programs-"))
        return self

    def __exit__(self, *_):
        self._stop()
        shutil.rmtree(self._folder)

    def check(self, program):
        """Fails unless every rank sees what it would see on the reference."""
        __tracebackhide__ = True
        if self._thread is None:
            self._start()
        self.count += 1
        try:
            for pipe in self._pipes:
                pipe.send((program, self._folder / str(self.count)))
            expected = emulate(program)
            logs = self._collect()
        except BaseException as error:
            self._stop()
            error.add_note(str(program))
            raise
        shutil.rmtree(self._folder / str(self.count), ignore_errors=True)
        if difference := _find_difference(logs, expected, _TOLERANCES[program.setup.dtype]):
            raise AssertionError(f"{difference}\n{program}")

    def _start(self):
        layout = self.layout
        pairs = [multiprocessing.Pipe() for _ in range(layout.size)]
        self._pipes, theirs = zip(*pairs, strict=True)
        self._report = "the ranks have ended"
        options = {"pipes": theirs, "layout": layout, "script": self._script, "fault": self._fault}
        env = {"SHOAL_SPLIT": layout.nodes} if layout.nodes else {}

        def run():
            try:
                where = {"backend": None, "nodes": [0] * layout.size, "env": env}
                run_ranks(_serve, layout.size, timeout=_TIMEOUT, limit=86_400, **where, **options)
            except pytest.fail.Exception as failure:
                self._report = str(failure)
            finally:
                for pipe in theirs:
                    pipe.close()

        self._thread, self._processes = threading.Thread(target=run, daemon=True), []
        self._thread.start()
        self._processes = self._collect()

    def _collect(self):
        answers = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
            for pipe in connection.wait(waiting):
                try:
                    answers[pipe] = pipe.recv()
                except (EOFError, ConnectionError):
                    self._processes = []
                    raise AssertionError(self._report) from None
                if isinstance(answers[pipe], str):
                    raise AssertionError(answers[pipe])
        return [answers[pipe] for pipe in self._pipes]

    def _stop(self):
        if self._thread is None:
            return
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        for pipe in self._pipes:
            pipe.close()
        self._thread.join()
        self._thread = None


def _serve(rank, size, pipes, layout, script, fault):
    pipe = pipes[rank]
    if layout.device != "cpu":
        simulator.start()
    init_group(rank, size, backend=layout.backend)
    logging.getLogger("shoal").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "shoal: the loss was not scaled")  # After a hand-over.
    pipe.send(os.getpid())
    with fault():
        for count in range(2**62):
            signal.alarm(0)
            gc.collect()
            if count < 2:  # The first program imports more.
                gc.freeze()
            program, folder = pipe.recv()
            signal.alarm(2 * _TIMEOUT)
            pipe.send(_run(script, program, rank, folder))


def _run(kind, program, rank, folder):
    """The log, or the text of an error."""
    step = "the start"
    try:
        script = kind(program, rank, folder)
        script.start()
        for position, step in enumerate(program.steps):
            script.run(position, step)
        return script.finish()
    except Exception:
        return f"rank {rank} raised at {step}:\n{traceback.format_exc()}"


def _find_difference(logs, expected, tolerance):
    for rank, (log, wanted) in enumerate(zip(logs, expected, strict=True)):
        for (position, label, value), (*place, right) in zip(log, wanted, strict=False):
            if [position, label] != place:
                return f"rank {rank} has {label} at step {position}, and the reference {place}"
            if not _is_close(value, right, tolerance):
                return f"rank {rank}, step {position}: {label} is\n{value}\nand not\n{right}"
        if len(log) != len(wanted):
            return f"rank {rank} has seen {len(log)} values, and the reference {len(wanted)}"
    weights = [[entry for entry in log if entry[1].startswith("weight")] for log in logs]
    for (position, label, first), *others in zip(*weights, strict=True):
        if not all(np.array_equal(first, other, equal_nan=True) for *_, other in others):
            return f"step {position}: the ranks' bits of {label} differ"
    return None


def _is_close(value, right, tolerance):
    if value is None or right is None:
        return value is right
    value, right = np.asarray(value, float), np.asarray(right, float)
    is_finite = np.isfinite(right)
    if value.shape != right.shape or (np.isfinite(value) != is_finite).any():
        return False
    value, right = value[is_finite], right[is_finite]
    return np.abs(value - right).max(initial=0) <= tolerance * np.abs(right).max(initial=1)
