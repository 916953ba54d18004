"""torchrun's agent, which starts, watches and restarts one node's ranks."""

import argparse
import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys
import time
from types import FrameType
from typing import Any

import torch
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec, WorkerState
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.rendezvous import RendezvousError

from shoal import _settings
from shoal._command import CommandError
from shoal._compat.elastic import AgentBase, raise_signal_exception
from shoal._library import core
from shoal.launch.run import supervisor
from shoal.launch.run.failures import (
    Failure,
    FailureLog,
    describe_first,
    describe_later,
    is_settled,
)
from shoal.launch.run.nodes import Nodes, choose_rendezvous


def _signal_rank(parent: subprocess.Popen[bytes], death_sig: signal.Signals) -> None:
    """Stands in for torch's way, which is to signal the process group of the rank's supervisor."""
    if death_sig in supervisor.REQUESTS:
        parent.send_signal(supervisor.REQUESTS[death_sig])
    else:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, death_sig)


class _Agent(AgentBase):
    """Also reports failures in order, and fails when another node does."""

    def __init__(self, spec: WorkerSpec, log: FailureLog) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull))
        self.status = 1
        self._log = log
        self._stopped_at: float | None = None
        self._nodes = spec.rdzv_handler if isinstance(spec.rdzv_handler, Nodes) else None

    def pass_on(self, number: int, _frame: object) -> None:
        for process in self.processes.subprocess_handlers.values() if self.processes else ():
            process.close(signal.Signals(number))

    def _stop(self, number: int, frame: FrameType | None) -> None:
        """Wrappers such as `timeout` repeat a signal. Only a second Ctrl-C ends the grace."""
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            raise_signal_exception(number, frame)
        if number == signal.SIGINT and time.monotonic() - self._stopped_at > 1:
            for process in self.processes.subprocess_handlers.values():
                process.proc.send_signal(signal.SIGALRM)  # A supervisor's alarm ends its rank.

    def start_workers(self, worker_group: WorkerGroup) -> Any:
        self._log.clear()
        self._own_result = RunResult(WorkerState.HEALTHY)
        self._first: Failure | None = None
        pids = super().start_workers(worker_group)
        for process in self.processes.subprocess_handlers.values():
            process.close = functools.partial(_signal_rank, process.proc)
        for number in supervisor.STOP_SIGNALS:
            signal.signal(number, self._stop)
        return pids

    def restart_workers(self, worker_group: WorkerGroup) -> None:
        self.store = worker_group.store = None  # The next store may want the same port.
        super().restart_workers(worker_group)

    def monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if self._own_result.state == WorkerState.HEALTHY:
            self._own_result = super().monitor_workers(worker_group)
        result, failures = self._own_result, self._log.failures()
        if result.state not in (WorkerState.HEALTHY, WorkerState.SUCCEEDED):
            self._report(result, failures)
            return result
        # A rank that has raised can take any time to exit, and its traceback must not wait.
        if is_settled(failures):
            self._show_first(failures[0])
        if not self._nodes or (result.state == WorkerState.SUCCEEDED and self._nodes.finish()):
            return result
        if (lost := self._nodes.lost_node()) is None:
            return RunResult(WorkerState.HEALTHY)
        sys.stderr.write(f"shoal: node {lost} has failed or is lost; its own output says why\n")
        self._report(result, failures)
        return RunResult(WorkerState.FAILED)

    def exit_barrier(self) -> None:
        if not self._nodes:
            super().exit_barrier()

    def _show_first(self, failure: Failure) -> None:
        if not self._first:
            self._first = failure
            is_alone = self.get_worker_group().group_world_size == 1
            sys.stderr.write(describe_first(failure, "" if is_alone else " on this node"))

    def _report(self, result: RunResult, failures: list[Failure]) -> None:
        # A supervisor that was killed has logged nothing, and has not ended what its rank started.
        for rank, ended in result.failures.items():
            if ended.exitcode == -signal.SIGKILL:
                failures.insert(0, Failure(rank, time.monotonic(), ended.exitcode))
                supervisor.end_descendants()
        unlogged = (Failure(rank, 0, ended.exitcode) for rank, ended in result.failures.items())
        if first := next(iter(failures or unlogged), None):
            self._show_first(first)
        sys.stderr.write(describe_later([one for one in failures if one != self._first]))
        self.status = self._first.status if self._first else 1
        if self.remaining_restarts:
            most = self.get_worker_group().spec.max_restarts
            sys.stderr.write(f"shoal: restart {most - self.remaining_restarts + 1} of {most}\n")


def run_node(options: argparse.Namespace, kind: str, words: list[str]) -> None:
    if not _settings.verbose():
        logging.disable(logging.ERROR)
    # The agent sets this only as it starts the ranks, and a container's first process has none.
    signal.signal(signal.SIGTERM, raise_signal_exception)
    try:
        status = _run_agent(options, kind, words)
    except SignalException as stop:
        sys.stderr.write(f"shoal: stopped by {stop.sigval.name}\n")
        status = 128 + stop.sigval
    except (RuntimeError, RendezvousError) as error:
        raise CommandError(str(error).removeprefix("shoal: ")) from error
    sys.exit(status)


def _run_agent(options: argparse.Namespace, kind: str, words: list[str]) -> int:
    rendezvous = choose_rendezvous(options)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    if isinstance(rendezvous, Nodes) and rendezvous.node.is_on_one_host:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")

    ranks, log = _count_ranks(options.nproc_per_node), FailureLog()
    affinities, threads = core.affinity() * ranks, core.threads_in_environment()
    places = [core.place(affinities, rank, threads) for rank in range(ranks)]
    settings = {"kind": kind, "agent": os.getpid(), "failure_log": log.path, "places": places}
    arguments = ["-u", supervisor.__file__, json.dumps(settings, separators=(",", ":")), *words]
    spec = WorkerSpec(
        role="default",
        local_world_size=ranks,
        rdzv_handler=rendezvous,
        entrypoint=sys.executable,
        args=tuple(word.replace("$", "$$") for word in arguments),  # The agent expands them.
        max_restarts=options.max_restarts,
    )
    supervisor.adopt_orphans()
    agent = _Agent(spec, log)
    # Schedulers send these to ask for a checkpoint before the time limit.
    for number in supervisor.SAVE_SIGNALS:
        signal.signal(number, agent.pass_on)
    # An elastic job goes on without a node that is told to stop, so its rendezvous stays open.
    with contextlib.ExitStack() as stack:
        if isinstance(rendezvous, Nodes):
            stack.callback(rendezvous.shutdown)
        result = agent.run()
        rendezvous.shutdown()
    return 0 if result is None or result.state == WorkerState.SUCCEEDED else agent.status


def _count_ranks(wanted: int | str | None) -> int:
    if isinstance(wanted, int):
        return wanted
    numa_nodes = core.numa_nodes_of_cores(True)
    if wanted == "cpu":
        return len(numa_nodes)
    gpus = torch.accelerator.device_count()
    if wanted == "gpu" and not gpus:
        raise CommandError("one rank for each GPU was asked for, but torch finds no GPU")
    return gpus or len(set(numa_nodes))
