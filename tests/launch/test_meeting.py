"""Ranks find each other under real launchers, with and without torch."""

import os
import re
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from launchers import NAMES, PEERS, Process, mpirun, run
from ranks import exchange, on_ranks, run_ranks

import shoal
from shoal import launch

RANK = [sys.executable, Path(__file__).with_name("without_torch.py")]


def reports(output):
    return sorted(re.findall("<(.*?)>", output))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.mark.parametrize("peer", ["openmpi", "mpich"])
def test_mpirun_on_one_host(peer, tmp_path):
    output = run([*mpirun(peer, 3), *RANK], tmp_path)
    assert reports(output) == [f"{NAMES[peer]} {rank}/3 {rank}/3 on 1" for rank in range(3)]


@pytest.mark.parametrize("peer", ["openmpi", "mpich"])
def test_bare_mpirun_on_hosts_whose_names_and_bridges_mislead(peer, new_hosts, tmp_path):
    hosts = new_hosts(2, loopback_names=True)
    for host in hosts:
        host.add_bridge()
    output = run([*mpirun(peer, 4, hosts, tmp_path), *RANK], tmp_path)
    assert reports(output) == [f"{NAMES[peer]} {rank}/4 {rank % 2}/2 on 2" for rank in range(4)]


AROUND_MPI = """
import ctypes, sys, shoal
load = lambda: ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
if sys.argv[2] != "later":
    load()
with shoal.Communicator.from_env(timeout=60) as before:
    assert sys.argv[2] == "unused" or load().MPI_Init(None, None) == 0
    with shoal.Communicator.from_env(timeout=60) as after:
        sys.stdout.write(f"<{before.nodes} {after.nodes}>")
assert sys.argv[2] == "unused" or load().MPI_Finalize() == 0
"""


@pytest.mark.parametrize(("count", "how"), [(1, "own"), (2, "own"), (2, "later"), (2, "unused")])
def test_open_mpi_may_start_later_and_bring_its_own_ucx(count, how, new_hosts, tmp_path):
    (script := tmp_path / "script.py").write_text(AROUND_MPI)
    program = [sys.executable, script, PEERS / "openmpi/lib/libmpi.so.40", how]
    launcher = mpirun("openmpi", 2, new_hosts(count), tmp_path)
    output = run([*launcher, "env", "SHOAL_SPLIT=2", *program], tmp_path)
    assert reports(output) == ["2 2"] * 2 and "WARN" not in output


def test_torchruns_own_store_without_torch(tmp_path):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *address, "--nproc-per-node=2"]
    output = run([*torchrun, RANK[1]], tmp_path)
    assert reports(output) == ["torchrun 0/2 0/2 on 1", "torchrun 1/2 1/2 on 1"]


def pod(host, rank, *arguments):
    variables = ["PET_NNODES=2", f"PET_NODE_RANK={rank}", "PET_MASTER_ADDR=master"]
    return [*host.prefix, "env", *variables, *RANK, *arguments]


def test_a_master_whose_name_and_then_port_come_late(new_hosts, tmp_path):
    first, second = new_hosts(2)
    with Process(pod(second, 1), tmp_path / "worker") as worker:
        time.sleep(1)
        second.run("sh", "-c", f"echo {first.address} master >> /etc/hosts")
        time.sleep(0.5)
        run(pod(first, 0), tmp_path)
        assert reports(worker.succeed()) == ["TrainJob 1/2 0/1 on 2"]


def test_a_master_that_never_comes(new_hosts, tmp_path):
    first, second = new_hosts(2)
    for stage in ("looking up the name failed", f"connecting to {first.address} failed"):
        with Process(pod(second, 1, "0.2"), tmp_path / stage) as worker:
            assert worker.wait() == 1
            assert "rank 1 (TrainJob, on host1) could not reach rank 0" in worker.output
            assert f"master, port 29500: {stage}" in worker.output
        second.run("sh", "-c", f"echo {first.address} master >> /etc/hosts")


def start_by_hand(rank, size, port):
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=port
    )


def use_both(rank, size, port, first):
    start_by_hand(rank, size, port)
    forms = {"shoal.init": shoal.init, "torch": lambda: dist.init_process_group("gloo")}
    before = shoal.Communicator.from_env()
    forms[first]()
    after = shoal.Communicator.from_env()
    x = torch.ones(1)
    dist.all_reduce(x, group=dist.new_group())
    for comm in (before, after):
        comm.all_reduce(x.numpy())
        comm.close()
    assert x.item() == size**3


@pytest.mark.parametrize("first", ["shoal.init", "torch"])
def test_torchs_group_and_communicators_share_one_port(first):
    run_ranks(use_both, 3, backend=None, nodes=[0] * 3, port=free_port(), first=first)


def find_the_port_taken(rank, size, port):
    start_by_hand(0, 2, port)
    with pytest.raises(RuntimeError, match=f"cannot listen on port {port} .* another program"):
        shoal.init(timeout=timedelta(seconds=5))


def test_a_port_that_another_job_has():
    with socket.create_server(("127.0.0.1", 0)) as other:
        run_ranks(find_the_port_taken, 1, backend=None, port=str(other.getsockname()[1]))


def init_in_a_pod(rank, size):
    os.environ.update(PET_NNODES="2", PET_NODE_RANK=str(rank), PET_MASTER_ADDR="host0")
    for _ in range(2):
        shoal.init()
        assert shoal.transport_to(1 - rank) == "tcp/eth0"
        assert [os.environ[name] for name in ("RANK", "LOCAL_RANK")] == [str(rank), "0"]
        assert (os.environ["MASTER_ADDR"], launch.find().launcher) == ("host0", "TrainJob")
        dist.barrier(dist.new_group())
        dist.destroy_process_group()


def test_init_across_hosts_and_again(new_hosts):
    run_ranks(init_in_a_pod, 2, backend=None, hosts=new_hosts(2, loopback_names=True))


EXPORTED_ADDRESS = """
import os, shoal
shoal.init()
shoal.Communicator.from_env().barrier()
os.write(1, f"<{os.environ['MASTER_ADDR']}>".encode())
"""


def test_init_under_bare_mpirun_tells_other_libraries_where_rank_0_is(new_hosts, tmp_path):
    hosts = new_hosts(2)
    (script := tmp_path / "script.py").write_text(EXPORTED_ADDRESS)
    output = run([*mpirun("mpich", 2, hosts, tmp_path), sys.executable, script], tmp_path)
    assert reports(output) == [str(hosts[0].address)] * 2


@on_ranks(1, backend=None, env={"PADDLE_TRAINERS_NUM": "2"})
def test_a_rank_of_paddles_launcher_never_trains_alone(rank, size):
    with pytest.raises(RuntimeError, match=r"paddle\.distributed\.launch"):
        shoal.init()


two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")


def init_on_two_cpus(rank, size, port, threads=None):
    """Returns the CPUs of each of its threads, and torch's thread count."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    torch.set_num_threads(threads or 2)
    start_by_hand(rank, size, port)
    shoal.init()
    masks = {frozenset(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")}
    exchange("done", rank)
    return masks, torch.get_num_threads()


def placed(size, **env):
    unset = {"OMP_NUM_THREADS": ""}
    options = {"backend": None, "nodes": [0] * size, "env": unset | env, "port": free_port()}
    results = run_ranks(init_on_two_cpus, size, **options)
    return [(len(mask), threads) for (mask,), threads in results], results


@two_cpus
def test_ranks_get_their_own_cores_unless_the_user_has_chosen():
    sizes, (first, second) = placed(2)
    assert sizes == [(1, 1)] * 2 and first != second
    assert placed(3)[0] == [(2, 1)] * 3
    assert placed(2, SHOAL_BIND="0")[0] == [(2, 1)] * 2
    assert placed(2, OMP_NUM_THREADS="2")[0] == [(2, 2)] * 2


def count_threads_after_accelerate(rank, size, port):
    import accelerate

    del os.environ["OMP_NUM_THREADS"]
    start_by_hand(rank, size, port)
    torch.set_num_threads(os.cpu_count() + 1)
    shoal.init(timeout=60)
    assert accelerate.PartialState(cpu=True).num_processes == size
    return torch.get_num_threads()


def test_accelerate_keeps_the_count():
    counts = run_ranks(count_threads_after_accelerate, 2, backend=None, port=free_port())
    assert counts == [os.cpu_count() + 1] * 2


@on_ranks(1, backend=None, env={"OMP_NUM_THREADS": ""})
def test_a_count_set_in_the_program_is_kept_and_logged(rank, size, tmp_path):
    threads = os.cpu_count() + 1
    torch.set_num_threads(threads)
    with open(tmp_path / "log", "w") as sys.stderr:
        shoal.init()
    sys.stderr = sys.__stderr__
    assert f"launcher: none; rank 0 of 1 has {threads} threads" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(("given", "seen"), [([], "None"), (["OMP_NUM_THREADS=1"], "1")])
def test_torchruns_default_of_one_thread_is_not_the_users(given, seen, tmp_path):
    ask = "from shoal._library import core; print(core.threads_in_environment())"
    agent = ["sh", "-c", 'TORCHELASTIC_RUN_ID=1 OMP_NUM_THREADS=1 "$@"; true', "agent"]
    clean = ["env", "-u", "OMP_NUM_THREADS", "-u", "MKL_NUM_THREADS", *given]
    assert run([*clean, *agent, sys.executable, "-c", ask], tmp_path).strip() == seen
