"""Runs a test on several real processes.

    @on_ranks(3)
    def test_sum(rank, size):
        x = torch.ones(1)
        dist.all_reduce(x)
        assert x.item() == size

Ranks are forked from a server that has already imported torch, so starting one takes
milliseconds. RANKS_BACKEND=gloo runs the same tests on Gloo, to tell a wrong test from a bug.

RANKS_NODES=2 deals every test's ranks in turn to two nodes. Nodes are test hosts where this process
may make them, and otherwise, or with RANKS_SPLIT=1, SHOAL_SPLIT's.
"""

import atexit
import faulthandler
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import pickle
import reprlib
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import connection, forkserver
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.hosts import INTERFACE, Host, make_hosts, why_no_hosts

BACKEND = os.environ.get("RANKS_BACKEND", "shoal")
NODES = int(os.environ.get("RANKS_NODES", "1"))

one_node = pytest.mark.skipif(NODES > 1, reason="it is about the ranks of one node")

_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

# Every torch optimizer imports _dynamo, which takes as long as torch itself.
_PRELOADS = ["pytest", "torch", "torch._dynamo", "torch.distributed.fsdp"]
_PRELOADS += ["transformers.models.llama.modeling_llama", "transformers.pipelines"]

# How long the other ranks get to report after one has failed.
_GRACE_SECONDS = 2


@dataclass(frozen=True)
class _Job:
    module: str
    function: str
    arguments: dict[str, Any]
    size: int
    backend: str | None
    timeout: float
    limit: int
    env: dict[str, str]
    folder: Path
    nodes: Sequence[int]
    hosts: Sequence[Host]


# The job that this process is a rank of.
_job: _Job | None = None


def run_ranks(
    function: Callable,
    size: int,
    *,
    backend: str | None = BACKEND,
    timeout: float = 60,
    limit: int = 120,
    env: Mapping[str, str] | None = None,
    killed: Collection[int] = (),
    nodes: Sequence[int] | None = None,
    hosts: Sequence[Host] = (),
    **arguments: Any,
) -> list:
    """Calls a module-level `function(rank, size, **arguments)` on `size` processes.

    Returns what each rank returned. The test fails if a rank raises or dies, and is skipped if a
    rank skips. Ranks and their children are gone on return. A rank may call this too, and its
    ranks then inherit its state (namespaces, limits, imports).

    backend: of the default group, or None for no group.
    timeout: of the default group, in seconds.
    limit: seconds after which a rank prints its stacks and is killed.
    env: extra environment, set after torch is imported and before shoal is.
    killed: the ranks that must end by SIGKILL. Their result is None.
    nodes: each rank's node, such as [0, 1, 0].
    hosts: the test hosts that `nodes` are. Without `nodes`, ranks are dealt to them in turn.
    """
    __tracebackhide__ = True
    nodes = nodes or [rank % (len(hosts) or NODES) for rank in range(size)]
    placement = {}
    if hosts := hosts or _hosts_for(nodes):
        placement["GLOO_SOCKET_IFNAME"] = INTERFACE
    elif len(set(nodes)) > 1:
        placement["SHOAL_SPLIT"] = ",".join(map(str, nodes))
    with tempfile.TemporaryDirectory(prefix="ranks-") as folder:
        job = _Job(
            module=function.__module__,
            function=function.__name__,
            arguments=arguments,
            size=size,
            backend=backend,
            timeout=timeout,
            limit=limit,
            env={**os.environ, **_ENVIRONMENT, **placement, **(env or {})},
            folder=Path(folder),
            nodes=nodes,
            hosts=hosts,
        )
        expected = [-signal.SIGKILL if rank in killed else 0 for rank in range(size)]
        codes = _run_processes(job, expected)
        reports = [_report_of(job, rank, codes[rank], expected[rank]) for rank in range(size)]

    for outcome, reason in reports:
        if outcome == "skipped":
            pytest.skip(reason)
    failures = [
        f"--- rank {rank} of {size} ---\n{text}"
        for rank, (outcome, text) in enumerate(reports)
        if outcome == "failed"
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [value for _, value in reports]


def on_ranks(*sizes: int, **options: Any) -> Callable:
    """Makes `test(rank, size, ...)` run on ranks, once for each of `sizes`.

    The options are those of run_ranks. Fixtures and parameters reach the ranks by pickle.
    """

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            __tracebackhide__ = True
            run_ranks(function, **options, **arguments)

        signature = inspect.signature(function)
        test.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
        return pytest.mark.parametrize("size", sizes, ids="{}ranks".format)(test)

    return decorate


def run_python(*arguments: str | Path, limit: int = 120, nodes: int = NODES) -> str:
    """Runs a fresh interpreter, which must succeed, and returns what it printed."""
    split = {"SHOAL_SPLIT": str(nodes)} if nodes > 1 else {}
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **_ENVIRONMENT, **split},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=limit)
        finally:
            _kill_session(process.pid)
    assert process.returncode == 0, f"exit status {process.returncode} after:\n{output}"
    return output


def init_group(rank: int, size: int, name: str = "default", backend: str = BACKEND) -> None:
    """On a rank: forms the default group through the file store called `name`."""
    dist.init_process_group(
        backend,
        init_method=(_job.folder / f"store-{name}").as_uri(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=_job.timeout),
    )


def nodes_of_ranks() -> Sequence[int]:
    """On a rank: where each rank was placed."""
    return _job.nodes


def host_of(rank: int) -> Host:
    """On a rank of a job on test hosts."""
    return _job.hosts[_job.nodes[rank]]


def post(key: str, value: Any = None) -> None:
    """On a rank: publishes a value to the others, without using any group."""
    _write(_job.folder / f"note-{key}", value)


def fetch(key: str) -> Any:
    """On a rank: waits for the value that some rank posts under `key`."""
    path = _job.folder / f"note-{key}"
    wait_until(path.exists)
    return pickle.loads(path.read_bytes())


def exchange(key: str, rank: int, value: Any = None) -> list:
    """On every rank: an all-gather, and so a barrier, that uses no group."""
    post(f"{key}-{rank}", value)
    return [fetch(f"{key}-{peer}") for peer in range(_job.size)]


def wait_until(condition: Callable[[], bool]) -> None:
    """On a rank: polls. The job's limit bounds the wait."""
    while not condition():
        time.sleep(0.005)


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _hosts_for(nodes: Sequence[int]) -> Sequence[Host]:
    if len(set(nodes)) == 1 or os.environ.get("RANKS_SPLIT") == "1" or why_no_hosts():
        return ()
    return _lasting_hosts(max(nodes) + 1)


@functools.cache
def _lasting_hosts(count: int) -> Sequence[Host]:
    """Shared by the tests that do not change their hosts."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(make_hosts(count))


def _context():
    if _job is not None:
        return multiprocessing.get_context("fork")
    forkserver.set_forkserver_preload(_PRELOADS)
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _run_processes(job: _Job, expected: list[int]) -> list[int | None]:
    """Returns each rank's exit code, or None for one that had to be killed."""
    context = _context()
    processes = []
    try:
        for rank in range(job.size):
            process = context.Process(target=_rank_main, args=(job, rank))
            process.start()
            processes.append(process)

        deadline = time.monotonic() + job.limit + _GRACE_SECONDS
        while True:
            codes = [process.exitcode for process in processes]
            now = time.monotonic()
            if None not in codes or now >= deadline:
                return codes
            if any(code not in (None, want) for code, want in zip(codes, expected, strict=True)):
                deadline = min(deadline, now + _GRACE_SECONDS)
            running = [p.sentinel for p, code in zip(processes, codes, strict=True) if code is None]
            connection.wait(running, deadline - now)
    finally:
        for process in processes:
            process.kill()
            if _job is None:
                _kill_session(process.pid)
        for process in processes:
            process.join()
            process.close()


def _kill_session(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _report_of(job: _Job, rank: int, code: int | None, expected: int) -> tuple[str, Any]:
    path = job.folder / f"report-{rank}"
    outcome, value = pickle.loads(path.read_bytes()) if path.exists() else ("returned", None)
    if outcome != "returned" or code == expected:
        return outcome, value
    if code is None:
        return "failed", "was still running, and was killed"
    if code == -signal.SIGALRM:
        return "failed", f"ran past the limit of {job.limit} s; its stacks are on stderr"
    return "failed", f"ended with status {code}, not {expected}"


def _rank_main(job: _Job, rank: int) -> None:
    global _job
    if _job is None:
        os.setsid()  # Whatever this rank starts, nested ranks too, can then be killed with it.
    _job = job
    gc.freeze()  # A collection would copy every page of the server's heap.
    os.environ.clear()
    os.environ.update(job.env)
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    # The rank enforces its own limit, so that it ends even if pytest was killed.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(job.limit)

    path = job.folder / f"report-{rank}"
    try:
        _write(path, ("returned", _call(job, rank)))
    except pytest.skip.Exception as skip:
        _write(path, ("skipped", skip.msg))
        sys.exit(1)
    except BaseException as error:
        _write(path, ("failed", _describe(error)))
        sys.exit(1)


def _call(job: _Job, rank: int) -> Any:
    if job.hosts:
        host_of(rank).enter()
    if "shoal" in (job.backend or BACKEND):
        importlib.import_module("shoal")
    function = inspect.unwrap(getattr(importlib.import_module(job.module), job.function))
    if job.backend is not None:
        init_group(rank, job.size, backend=job.backend)
    result = function(rank, job.size, **job.arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception(error))
    if isinstance(error, AssertionError) and not error.args:
        # pytest does not rewrite the asserts of a rank, so show what they looked at.
        brief = reprlib.Repr()
        brief.maxstring = brief.maxother = 400
        frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        text += "".join(f"  {name} = {brief.repr(v)}\n" for name, v in frame.f_locals.items())
    return text


def _write(path: Path, value: Any) -> None:
    partial = path.with_name(f"partial-{os.getpid()}-{path.name}")
    partial.write_bytes(pickle.dumps(value))
    partial.rename(path)
