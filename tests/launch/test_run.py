"""`shoal run`. It is forked from a server that has torch, and its ranks need none."""

import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from launchers import eventually, is_running, kill_all_on
from ranks import _context

from shoal.cli import main

PRELUDE = """
import json, os, signal, subprocess, sys, time
rank, folder = int(os.environ["RANK"]), os.path.dirname(__file__)
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def join():
    import shoal
    return shoal.Communicator.from_env(timeout=100)
"""


def be_shoal_run(words, log, env, host):
    if host:
        host.enter()
    for stream, path in ((1, log), (2, f"{log}-errors")):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.pop("OMP_NUM_THREADS", None)
    os.environ.update(env)
    sys.exit(main(["run", *words]))


class Run:
    def __init__(self, words, log, env, host):
        self.log = log
        log.touch()
        self.process = _context().Process(target=be_shoal_run, args=(words, log, env, host))
        self.process.start()

    @property
    def output(self):
        return self.log.read_bytes().decode()

    @property
    def errors(self):
        return Path(f"{self.log}-errors").read_text()

    def await_lines(self, count):
        eventually(lambda: self.output.count("\n") >= count or not self.process.is_alive())
        assert self.output.count("\n") >= count, self.errors

    def ends_with(self, status):
        self.process.join(100)
        assert self.process.exitcode == status, self.errors
        return self

    def values(self):
        return [json.loads(line.split("] ", 1)[1]) for line in sorted(self.output.splitlines())]


@pytest.fixture
def shoal_run(tmp_path):
    runs = []

    def start(options, code=None, *arguments, host=None, **env):
        script = tmp_path / f"script {len(runs)}.py"
        script.write_text(PRELUDE + (code or ""))
        words = [*options.split(), *([str(script)] if code else []), *arguments]
        runs.append(Run(words, tmp_path / f"log{len(runs)}", env, host))
        return runs[-1]

    yield start
    for run in runs:
        run.process.kill()
        run.process.join()


def test_arguments_stay_text_and_output_shows_its_rank(shoal_run):
    words = ["$$", "${local_rank}", "a b", "--", "-n", "", "é\n"]
    code = "print(json.dumps([__name__, sys.argv[1:]])); sys.stderr.write('no newline')"
    run = shoal_run("-n 2", code, *words).ends_with(0)
    assert run.values() == [["__main__", words]] * 2
    assert sorted(run.errors.splitlines()) == ["[rank 0] no newline", "[rank 1] no newline"]


@pytest.mark.parametrize("program", ["late.py", "-m late"])
def test_the_program_stays_main_for_what_it_saves_at_exit(shoal_run, tmp_path, program):
    (tmp_path / "late.py").write_text("""
import atexit, os, pickle
class State: pass
atexit.register(lambda: print(bool(pickle.dumps(State())), os.path.isabs(__file__)))
""")
    words = [str(tmp_path / program)] if program.endswith(".py") else program.split()
    path = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    run = shoal_run("-n 1", None, *words, PYTHONPATH=path).ends_with(0)
    assert run.output == "True True\n", run.errors


def test_modules_and_executables(shoal_run):
    module = shoal_run("-n 1 -m platform")
    command = shoal_run("-n 2 --no-python -- sh -c", None, "echo $RANK; exit 0")
    assert module.ends_with(0).output.startswith("Linux")
    assert sorted(command.ends_with(0).output.splitlines()) == ["[rank 0] 0", "[rank 1] 1"]


SHOW = """
names = ["WORLD_SIZE", "MASTER_PORT", "OMP_NUM_THREADS"]
print(json.dumps([*map(os.environ.get, names), sorted(os.sched_getaffinity(0))]))
"""


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs CPUs 0 and 1")
def test_one_rank_for_each_numa_node(shoal_run):
    machine = {"HWLOC_SYNTHETIC": "pack:2 [numa] core:1 pu:1", "CUDA_VISIBLE_DEVICES": ""}
    values = shoal_run("", SHOW, PET_NPROC_PER_NODE="auto", **machine).ends_with(0).values()
    assert [(size, threads, cpus) for size, _, threads, cpus in values] == [
        ("2", "1", [0]),
        ("2", "1", [1]),
    ]


def test_deepspeeds_flags_and_a_port_that_survives_a_restart(shoal_run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flags = f"--num_gpus=3 --num_nodes 1 --master_addr localhost --master_port {port}"
        assert "another program or job" in shoal_run(flags, SHOW).ends_with(1).errors
    code = f"attempt or sys.exit(1)\n{SHOW}"
    run = shoal_run(f"{flags} --max_restarts 1", code, OMP_NUM_THREADS="7").ends_with(0)
    assert [value[:3] for value in run.values()] == [["3", str(port), "7"]] * 3


@pytest.mark.parametrize(
    ("failure", "status", "shown"),
    [
        ("raise KeyError('the cause')", 1, "exit status 1:\nTraceback"),
        ("sys.exit(7)", 7, "exit status 7\n"),
        ("os._exit(9)", 9, "exit status 9\n"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "signal 9 (Killed)\n"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "signal 15 (Terminated)\n"),
    ],
)
def test_the_first_failure_comes_first_though_it_exits_last(shoal_run, failure, status, shown):
    code = f"""
import atexit
atexit.register(time.sleep, 20 * (rank == 2))
comm = join()
comm.barrier()
if rank == 2:
    {failure}
comm.barrier()
"""
    errors = shoal_run("-n 3", code).ends_with(status).errors
    assert errors.startswith(f"shoal: rank 2 failed first, with {shown}")
    assert "supervisor" not in errors and "runpy" not in errors
    assert errors.count("Traceback") <= 1
    # After a silent death, the peers may be stopped before they can complain.
    assert failure.startswith("os.") or re.search(r"then ranks? [01].*rank 2", errors)


def test_restarts_are_counted_and_end(shoal_run):
    code = "comm = join(); print(attempt); comm.barrier(); sys.exit(5 * rank)"
    run = shoal_run("-n 2 --max-restarts 2", code).ends_with(5)
    assert run.values() == [0, 1, 2] * 2
    assert re.findall(r"restart (\d) of 2", run.errors) == ["1", "2"]


FAMILY = """
daemon = subprocess.Popen(["sleep", "100"], start_new_session=True)
print(json.dumps([os.getppid(), os.getpid(), daemon.pid]))
while not os.path.exists(folder + "/go"):
    time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("victim", "stop", "status"),
    [
        (None, None, 0),
        ("launcher", signal.SIGKILL, -9),
        ("launcher", signal.SIGTERM, 143),
        ("launcher", signal.SIGINT, 130),
        ("rank", signal.SIGKILL, 137),
        ("supervisor", signal.SIGKILL, 137),
    ],
)
def test_no_process_is_orphaned(shoal_run, tmp_path, victim, stop, status):
    run = shoal_run("-n 2", FAMILY)
    run.await_lines(2)
    families = run.values()
    pids = {"launcher": run.process.pid, "supervisor": families[0][0], "rank": families[0][1]}
    os.kill(pids[victim], stop) if victim else (tmp_path / "go").touch()
    run.ends_with(status)
    eventually(lambda: not any(is_running(pid) for family in families for pid in family), 10)


ASKED_TO_SAVE = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
print(os.getpgrp())
assert signal.sigtimedwait([signal.SIGUSR1], 60)
"""


@pytest.mark.parametrize("target", ["launcher", "groups"])
def test_sigusr1_is_for_the_ranks(shoal_run, target):
    run = shoal_run("--standalone -n 2", ASKED_TO_SAVE)
    run.await_lines(2)
    for pid in [run.process.pid] if target == "launcher" else [-group for group in run.values()]:
        os.kill(pid, signal.SIGUSR1)
    run.ends_with(0)


SAVES_SLOWLY = """
reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)  # It gets a byte for each signal.
came = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: came.append(True))
print(os.getpgrp())
while not came:
    time.sleep(0.01)
time.sleep(0.5 + rank)
with open(f"{folder}/saved-{rank}", "wb") as file:
    file.write(os.read(reader, 10))
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("stop", "targets", "status"),
    [
        (signal.SIGINT, ["launcher"], 130),
        (signal.SIGTERM, ["launcher", "launcher"], 143),
        (signal.SIGTERM, ["launcher", "groups"], 143),
        (signal.SIGTERM, ["groups"], 1),
        (signal.SIGUSR1, ["launcher", "groups"], 0),
    ],
    ids=str,
)
def test_each_rank_gets_one_signal_and_time_to_save(shoal_run, tmp_path, stop, targets, status):
    run = shoal_run("--standalone -n 2", SAVES_SLOWLY, str(min(status, 1)))
    run.await_lines(2)
    pids = {"launcher": [run.process.pid], "groups": [-group for group in run.values()]}
    for target in targets:
        for pid in pids[target]:
            os.kill(pid, stop)
        time.sleep(0.03)
    run.ends_with(status)
    assert [list((tmp_path / f"saved-{rank}").read_bytes()) for rank in range(2)] == [[stop]] * 2


def test_a_second_ctrl_c_ends_the_ranks_at_once(shoal_run):
    run = shoal_run("--standalone -n 2", SAVES_SLOWLY.replace("0.5 + rank", "60"), "0")
    run.await_lines(2)
    for pause in (1.5, 0):
        os.kill(run.process.pid, signal.SIGINT)
        time.sleep(pause)
    eventually(lambda: not any(map(is_running, run.values())), 10)
    run.ends_with(130)


def test_two_jobs_at_once_listen_on_loopback_only(shoal_run, new_hosts, tmp_path):
    (host,) = new_hosts(1)
    runs = [shoal_run("-n 2", f"comm = join()\n{FAMILY}comm.barrier()", host=host) for _ in "ab"]
    for run in runs:
        run.await_lines(2)
    listening = [line.split()[3] for line in host.run("ss", "-Hltn").splitlines()]
    assert len(listening) == 2 and all(one.startswith("127.0.0.1:") for one in listening)
    (tmp_path / "go").touch()
    for run in runs:
        run.ends_with(0)


def pod(index, **more):
    return {"PET_NNODES": "2", "PET_NODE_RANK": str(index), "PET_MASTER_ADDR": "host0", **more}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_node_that_dies_before_its_ranks_meet_comes_back(shoal_run, new_hosts, tmp_path, victim):
    hosts = new_hosts(2, loopback_names=True)
    code = """
if not os.path.exists(folder + "/go"):
    print(0)
    time.sleep(100)
print(json.dumps([join().size, os.environ["MASTER_ADDR"]]))
"""

    def start(node):
        return shoal_run(
            f"-n {node + 1}", code, host=hosts[node], **pod(node, PET_MAX_RESTARTS="1")
        )

    runs = [start(0), start(1)]
    for node, run in enumerate(runs):
        run.await_lines(node + 1)
    (tmp_path / "go").touch()
    runs[victim].process.kill()
    kill_all_on(hosts[victim])
    runs[victim] = start(victim)
    for run in runs:
        assert run.ends_with(0).values()[-1] == [3, hosts[0].address]
    assert f"node {victim} has failed or is lost" in runs[1 - victim].errors


@pytest.mark.parametrize("failing", [0, 1])
def test_a_node_that_has_finished_still_fails_with_another(shoal_run, new_hosts, failing):
    code = f"rank == {failing} and (time.sleep(0.5), sys.exit(4))"
    runs = [shoal_run("-n 1", code, host=host, **pod(i)) for i, host in enumerate(new_hosts(2))]
    runs[failing].ends_with(4)
    assert f"node {failing} has failed" in runs[1 - failing].ends_with(1).errors


def test_an_elastic_pytorchjob(shoal_run, new_hosts):
    elastic = {"PET_NNODES": "2:2", "PET_RDZV_ENDPOINT": "host0:23456", "PET_RDZV_BACKEND": "c10d"}
    runs = [shoal_run("-n 1", "print(join().nodes)", host=host, **elastic) for host in new_hosts(2)]
    assert [run.ends_with(0).values() for run in runs] == [[2], [2]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-n 2", "name the program"),
        ("missing.py", "no script 'missing.py'"),
        ("--no-python missing", "no executable 'missing'"),
        ("-n 0 -m platform", "above zero"),
        ("-n 100000 -m platform", "at most 1024"),
        ("--hostfile hosts -m platform", "--hostfile"),
        ("--num_nodes 2 -m platform", "--node-rank and --master-addr"),
        ("--nnodes 2 --node-rank 2 -m platform", "below --nnodes"),
        ("--nnodes 1:2 -m platform", "needs --rdzv-endpoint"),
        (
            "--nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --timeout 0.1 -m platform",
            "could not reach rank 0",
        ),
    ],
)
def test_bad_commands_are_explained(shoal_run, new_hosts, options, cause):
    run = shoal_run(options, host=new_hosts(1)[0] if "--timeout" in options else None)
    run.process.join(100)
    assert run.process.exitcode in (1, 2)
    assert cause in run.errors and "Traceback" not in run.errors
