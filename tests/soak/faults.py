"""Fault trials. Each starts a job on two test hosts, strikes it once, and examines what is left."""

import contextlib
import ctypes
import gc
import multiprocessing.connection
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from faulted_job import PHASES, Job, Progress, Training, die_with_parent

from benchmarks.hosts import Host, make_hosts

# A job must come through the brief ones unharmed.
FAULTS = ["kill", "stop", "partition", "kill of all", "brief stop", "brief partition"]

# For faults that only the timeout reveals. It is doubled on a machine that is too slow for it.
_SHORT_TIMEOUT = 2
# For the others, which must not need it.
_LONG_TIMEOUT = 600
# A job that needs this much longer than its timeouts explain has hung.
_GRACE_SECONDS = 25

_CLONE_NEWIPC = 0x08000000
_FORK = multiprocessing.get_context("fork")


@dataclass(frozen=True)
class Plan:
    fault: str
    phase: str
    nodes: tuple[int, ...]  # Each rank's host.
    victim: int
    moment: float  # From 0 to 1: how far into start-up, or into one lap.
    length: float  # Of a brief fault, in seconds.

    @classmethod
    def draw(cls, seed: int, trial: int) -> "Plan":
        """Any 24 trials in a row have each fault in each phase."""
        draw = random.Random(f"{seed} {trial}")
        fault = FAULTS[trial % len(FAULTS)]
        layouts = [(0, 1), (0, 1, 0), (0, 1, 1)]
        nodes = draw.choice(layouts if "partition" in fault else [*layouts, (0, 0), (0, 0, 0)])
        phase = PHASES[trial // len(FAULTS) % len(PHASES)]
        return cls(fault, phase, nodes, draw.randrange(len(nodes)), draw.random(), draw.random())


class _Mistimed(Exception):
    """The job timed out before the fault, or the moment was missed."""


def _wait_until(condition: Callable[[], bool], seconds: float, nap: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(nap)
    return True


class _Trial:
    def __init__(self, plan: Plan, hosts: Sequence[Host], folder: Path, timeout: float) -> None:
        self._plan, self._hosts, self._log = plan, hosts, folder / "log"
        size = len(plan.nodes)
        self._job = Job(
            size, plan.phase, timeout, folder / "checkpoint", folder / "scratch", hosts[0].address
        )
        self._progress = _FORK.RawArray(Progress, size)
        self._ranks = [
            _FORK.Process(target=self._job.run, args=(rank, hosts[node], shown, self._log))
            for rank, (node, shown) in enumerate(zip(plan.nodes, self._progress, strict=True))
        ]
        self._victim = self._ranks[plan.victim]
        self._others = [rank for rank in self._ranks if rank is not self._victim]

    def run(self, start_up_seconds: float) -> float | None:
        """Returns how long start-up took, if it ended before the fault."""
        self._job.scratch.mkdir()
        try:
            for rank in self._ranks:
                rank.start()
            measured = self._freeze(start_up_seconds)
            self._strike()
            self._check_ends()
            self._check_leftovers()
            self._check_checkpoint()
        except AssertionError as error:
            error.args = (f"{error}\n{self._log.read_text()}",)
            raise
        finally:
            for rank in self._ranks:
                rank.kill()
                rank.join()
        return measured

    def _signal(self, ranks, number: int) -> None:
        for rank in ranks:
            if rank.is_alive():
                os.kill(rank.pid, number)

    def _has_ended(self) -> bool:
        return any(shown.error for shown in self._progress) or not all(
            rank.is_alive() for rank in self._ranks
        )

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        if not _wait_until(lambda: condition() or self._has_ended(), 2 * _GRACE_SECONDS, 0.003):
            self._fail_as_hung(what)

    def _freeze(self, start_up_seconds: float) -> float | None:
        """Stops all ranks with the victim in the phase, so that a slow strike still lands there."""
        plan, shown, began = self._plan, self._progress[self._plan.victim], time.monotonic()
        span = start_up_seconds
        if plan.phase != "start-up":
            self._await(lambda: shown.laps > 0, "before the fault")
            span = (time.monotonic() - shown.started_at) / max(shown.laps, 1)
        for attempt in range(1, 100):
            time.sleep(span * (attempt * plan.moment % 1))
            self._signal([self._victim, *self._others], signal.SIGSTOP)
            if self._has_ended():
                assert self._job.timeout < _LONG_TIMEOUT, "the job failed before the fault"
                raise _Mistimed(None)
            if PHASES[shown.phase] == plan.phase:
                self._struck_in_start_up = not all(rank.started_at for rank in self._progress)
                return shown.started_at - began if shown.started_at else None
            if plan.phase == "start-up":
                raise _Mistimed(shown.started_at - began)
            self._signal(self._ranks, signal.SIGCONT)
        raise AssertionError("the victim was never found in the phase")

    def _strike(self) -> None:
        fault = self._plan.fault
        with contextlib.ExitStack() as stack:
            if "kill" in fault:
                self._signal(self._ranks if "all" in fault else [self._victim], signal.SIGKILL)
            elif "partition" in fault:
                stack.enter_context(self._hosts[1].cut_off())
            running = self._others if "stop" in fault else self._ranks
            self._signal(running, signal.SIGCONT)
            if "brief" in fault:
                time.sleep(1.5 * self._plan.length)
            else:
                self._await_exits(running, "after the fault")
        self._signal(self._ranks, signal.SIGCONT)
        if "brief" in fault:
            laps = self._progress[0].laps
            self._await(lambda: self._progress[0].laps > laps, "once the fault was over")
            self._progress[0].may_finish = True
        self._await_exits(self._ranks, "once the fault was over")

    def _await_exits(self, ranks, what: str) -> None:
        # A rank may wait in vain in one group, and then for its calls in another to end.
        timeouts = 0 if self._job.timeout == _LONG_TIMEOUT else 2 * self._job.timeout
        deadline = time.monotonic() + timeouts + _GRACE_SECONDS
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
            if rank.is_alive():
                self._fail_as_hung(what)

    def _fail_as_hung(self, what: str) -> None:
        alive = [number for number, rank in enumerate(self._ranks) if rank.is_alive()]
        for rank in self._ranks:
            self._signal([rank], signal.SIGALRM)  # It prints its stacks.
            time.sleep(0.3)
        raise AssertionError(f"the job hung {what}, with ranks {alive} alive")

    def _check_ends(self) -> None:
        fault = self._plan.fault
        for number, (rank, shown) in enumerate(zip(self._ranks, self._progress, strict=True)):
            was_killed = fault == "kill of all" or (fault == "kill" and rank is self._victim)
            status = -signal.SIGKILL if was_killed else 0
            assert rank.exitcode == status, f"rank {number} ended with status {rank.exitcode}"
            if not was_killed:
                assert bool(shown.error) != ("brief" in fault), f"rank {number}: {shown.error}"
        if fault in ("kill", "stop") and not self._struck_in_start_up:
            errors = [p.error for n, p in enumerate(self._progress) if n != self._plan.victim]
            assert f"rank {self._plan.victim}" in str(errors), "nobody named the victim"

    def _check_leftovers(self) -> None:
        for rank in self._ranks:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
                raise AssertionError("a rank left a process behind")
        folders = [self._job.scratch, *(f"/proc/{h.holder}/root/dev/shm" for h in self._hosts)]
        assert not (files := [f for one in folders for f in os.listdir(one)]), f"left: {files}"
        assert Path("/proc/sysvipc/shm").read_text().count("\n") == 1, "a segment was left"

    def _check_checkpoint(self) -> None:
        training, folder = Training(), self._job.checkpoint
        training.load(folder)
        saved = max(shown.saved for shown in self._progress)
        assert training.steps >= saved, f"step {saved} was saved, and {training.steps} is there"
        training.step()  # It needs the right momentum.
        if self._plan.phase == "save":
            training.save(folder)
            assert len(names := os.listdir(folder)) == 2, f"the next save left {names}"


class _Worker:
    """Runs one trial after another, on hosts whose shared memory is their own."""

    def __init__(self, hosts: Sequence[Host], first_checkpoint: Path) -> None:
        assert ctypes.CDLL(None).unshare(_CLONE_NEWIPC) == 0
        for host in hosts:
            host.run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        self._hosts, self._first_checkpoint = hosts, first_checkpoint
        self._start_up_seconds = 0.3

    def run(self, plan: Plan) -> None:
        # Until the ranks have met, a death too is known only by the timeout.
        needs_timeout = plan.fault in ("stop", "partition") or (
            plan.fault == "kill" and plan.phase == "start-up"
        )
        timeout = _SHORT_TIMEOUT if needs_timeout else _LONG_TIMEOUT
        while True:
            with tempfile.TemporaryDirectory(dir=self._first_checkpoint.parent) as folder:
                shutil.copytree(self._first_checkpoint, Path(folder, "checkpoint"))
                try:
                    trial = _Trial(plan, self._hosts, Path(folder), timeout)
                    measured = trial.run(self._start_up_seconds)
                    self._start_up_seconds = measured or self._start_up_seconds
                    return
                except _Mistimed as miss:
                    if miss.args[0] is None:
                        timeout *= 2
                        assert timeout < _GRACE_SECONDS, "the job fails with no fault"
                    else:
                        self._start_up_seconds = 0.9 * miss.args[0]


def _work(seed: int, first_checkpoint: Path, trials, results) -> None:
    os.setsid()
    die_with_parent()
    with make_hosts(2) as hosts:
        worker = _Worker(hosts, first_checkpoint)
        for trial in iter(trials.get, None):
            plan = Plan.draw(seed, trial)
            try:
                worker.run(plan)
                results.send((trial, str(plan), None))
            except Exception:
                results.send((trial, str(plan), traceback.format_exc()))


def run_trials(
    seed: int, trials: Sequence[int], at_once: int
) -> Iterator[tuple[int, str, str | None]]:
    """Each trial's number, what it was, and its failure if any, as they end."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        # This also imports all that the ranks need, so that they start in milliseconds.
        training, first_checkpoint = Training(), Path(folder, "first")
        training.step()
        training.save(first_checkpoint)
        training.load(first_checkpoint)
        del training
        gc.collect()
        gc.freeze()

        waiting, readers, workers = _FORK.Queue(), [], []
        for _ in range(at_once):
            reader, writer = _FORK.Pipe(duplex=False)
            readers.append(reader)
            workers.append(
                _FORK.Process(target=_work, args=(seed, first_checkpoint, waiting, writer))
            )
            workers[-1].start()
            writer.close()
        try:
            for trial in [*trials, *[None] * at_once]:
                waiting.put(trial)
            while readers:
                for reader in multiprocessing.connection.wait(readers):
                    try:
                        yield reader.recv()
                    except EOFError:
                        readers.remove(reader)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
            gc.unfreeze()
