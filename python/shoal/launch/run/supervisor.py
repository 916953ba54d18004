"""The parent of one rank: `supervisor.py SETTINGS WORD...`. It imports nothing of Shoal.

It binds the rank, marks its output, logs when and how it failed, and ends all that the rank has
started. The two have a process group. Schedulers signal every process of a job, and so the agent
only asks for a signal, which the supervisor sends unless the group has just had it.
"""

import contextlib
import ctypes
import functools
import io
import json
import math
import os
import re
import runpy
import signal
import sys
import threading
import time
import types
from typing import Any, NoReturn

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
SAVE_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
#: By signal, the one with which the agent asks for it.
REQUESTS = {
    number: signal.SIGRTMIN + index
    for index, number in enumerate(sorted(STOP_SIGNALS | SAVE_SIGNALS))
}
# How much later than the agent's copy of a signal the group's own may come.
_LAG_SECONDS = 0.2
# The agent kills the group after 30 s, which would spare whatever has left the group.
_GRACE_SECONDS = 25
_LONGEST_LINE = 1 << 20


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _log_failure(settings: dict[str, Any], when: float, code: int, text: str | None) -> None:
    line = json.dumps({"rank": settings["rank"], "time": when, "code": code, "text": text}) + "\n"
    with contextlib.suppress(OSError), open(settings["failure_log"], "ab", buffering=0) as log:
        log.write(line.encode())


def _run_as_main(kind: str, name: str) -> None:
    """The program stays __main__ after its last line, for its threads and exit handlers.

    runpy's public functions would put this file back, and pickle then finds none of its classes.
    """
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
        return
    sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
    if not name.endswith(".py"):  # It may be a folder, an archive or bytecode.
        runpy.run_path(name, run_name="__main__")
        return
    path = program.__file__ = os.path.join(os.getcwd(), name)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(program))


def _be_rank(settings: dict[str, Any], words: list[str]) -> None:
    if settings["kind"] == "executable":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(words[0], words)
    rank, sys.argv = os.getpid(), words
    try:
        _run_as_main(settings["kind"], words[0])
    except BaseException as error:
        # Logged now: the peers fail as this rank shuts down, and may well be gone before it is.
        when = time.monotonic()
        if os.getpid() != rank:
            raise
        code, text = _ending(error)
        if code:
            _log_failure(settings, when, code, text)
        sys.exit(code)


def _ending(error: BaseException) -> tuple[int, str]:
    """The exit status that Python would give, and what it would print."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) % 256, ""
        return 1, str(error.code)
    frames = error.__traceback__
    while frames and id(frames.tb_frame.f_globals) in (id(globals()), id(vars(runpy))):
        frames = frames.tb_next
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    # torch's hook marks each line with the rank.
    text = re.sub(r"^\[rank\d+\]: ", "", shown.getvalue(), flags=re.MULTILINE)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, text


def _copy_lines(source: int, target: int, mark: bytes) -> None:
    """A write for each line, so that ranks do not mix theirs. Progress bars end lines with CR."""
    rest = b""
    with (
        contextlib.suppress(BrokenPipeError),
        open(source, "rb", buffering=0) as pipe,
        open(target, "wb", closefd=False) as output,
    ):
        while (block := pipe.read(65536)) or rest:
            lines = (rest + (block or b"\n")).splitlines(keepends=True)
            is_open = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LONGEST_LINE
            rest = lines.pop() if is_open else b""
            for line in lines:
                output.write(mark + line)
                output.flush()


def _kill_children() -> None:
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{entry}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(entry), signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants() -> None:
    """After adopt_orphans(), each child that dies leaves its own children to this process."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-1, os.WNOHANG)  # It raises when there is none.
            _kill_children()
            os.wait()


def _supervise(settings: dict[str, Any], rank: int, pipes: dict[int, tuple[int, int]]) -> NoReturn:
    is_stopping = False
    came_at: dict[int, float] = {}

    def note_stop(number: int) -> None:
        nonlocal is_stopping
        if number in STOP_SIGNALS and not is_stopping:
            is_stopping = True
            signal.alarm(_GRACE_SECONDS)

    def on_signal(number: int, _frame: object) -> None:
        came_at[number] = time.monotonic()
        note_stop(number)

    def on_request(number: int, *_: object) -> None:
        asked_at = time.monotonic()
        note_stop(number)
        time.sleep(_LAG_SECONDS)
        if number in STOP_SIGNALS:  # A second one would cut short the rank's save.
            is_repeat = not STOP_SIGNALS.isdisjoint(came_at)
        else:
            is_repeat = came_at.get(number, -math.inf) > asked_at - _LAG_SECONDS
        if not is_repeat:
            os.killpg(0, number)

    copiers = []
    for target, (reader, writer) in pipes.items():
        os.close(writer)
        mark = f"[rank {settings['rank']}] ".encode()
        copiers.append(threading.Thread(target=_copy_lines, args=(reader, target, mark)))
        copiers[-1].start()
    for number, request in REQUESTS.items():
        signal.signal(number, on_signal)
        signal.signal(request, functools.partial(on_request, number))
        # It may have come before there was a rank to get it.
        if number in STOP_SIGNALS & signal.sigpending():
            os.kill(rank, number)
    signal.signal(signal.SIGALRM, lambda *_: _kill_children())
    # The others stay blocked: sent to the group, they are meant for the rank.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*REQUESTS, *REQUESTS.values(), signal.SIGALRM})

    while (ended := os.wait())[0] != rank:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    if code and not is_stopping:
        _log_failure(settings, time.monotonic(), code, None)
    end_descendants()
    for copier in copiers:
        copier.join()
    os._exit(128 - code if code < 0 else code)


def main() -> None:
    settings, words = json.loads(sys.argv[1]), sys.argv[2:]
    settings["rank"] = int(os.environ["RANK"])
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    cpus, threads = settings["places"][int(os.environ["LOCAL_RANK"])]
    if cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cpus)
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    adopt_orphans()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGALRM)
    if os.getppid() != settings["agent"]:
        return
    pipes = {target: os.pipe() for target in (1, 2) if os.environ["WORLD_SIZE"] != "1"}
    if rank := os.fork():
        _supervise(settings, rank, pipes)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for target, (reader, writer) in pipes.items():
        os.dup2(writer, target)
        os.close(reader)
        os.close(writer)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _be_rank(settings, words)


if __name__ == "__main__":
    main()
