"""The demo, unchanged, under each real launcher."""

import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from launchers import NAMES, PEERS, Process, eventually, kill_all_on, mpirun, path_with, run

WITHOUT_TORCH = [sys.executable, Path(__file__).parents[1] / "launch/without_torch.py"]


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PATH", path_with())


def check_launcher(words, name, nodes, demo, folder):
    output = run([*words, *demo.command], folder)
    assert f"launcher: {name}; rank 0 of 2" in output
    demo.check(output)
    reports = re.findall(rf"<{name} (\d)/2 \S+ on {nodes}>", run([*words, *WITHOUT_TORCH], folder))
    assert sorted(reports) == ["0", "1"]


@pytest.mark.parametrize(
    "launcher", ["torchrun --standalone --nproc-per-node 2", "shoal run -n 2"], ids=lambda w: w[:9]
)
def test_torchrun(launcher, new_hosts, demo, tmp_path):
    (host,) = new_hosts(1)
    check_launcher([*host.prefix, *launcher.split(), "--no-python"], "torchrun", 1, demo, tmp_path)


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("peer", NAMES)
def test_mpirun(peer, nodes, new_hosts, demo, tmp_path):
    words = mpirun(peer, 2, new_hosts(nodes), tmp_path)
    check_launcher(words, NAMES[peer], nodes, demo, tmp_path)


USE_MPI_TOO = """
import ctypes, sys, shoal
library = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
steps = [lambda: library.MPI_Init(None, None), lambda: shoal.Communicator.from_env().close()]
for step in steps[::int(sys.argv[2])]:
    assert not step()
assert not library.MPI_Finalize()
"""


@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
@pytest.mark.parametrize("peer", NAMES)
def test_the_program_may_use_mpi_too(peer, order, new_hosts, tmp_path, request):
    if (peer, order) == ("openmpi", -1):
        reason = "Open MPI 5's MPI_Init does not find its local rank once PMIx has been used"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    (script := tmp_path / "both.py").write_text(USE_MPI_TOO)
    library = min((PEERS / peer / "lib").glob("libmpi.so.*"))
    fabrics = {"FI_PROVIDER_PATH": str(PEERS / "intelmpi/lib/libfabric")} if "intel" in peer else {}
    words = [*mpirun(peer, 2, new_hosts(2), tmp_path), sys.executable, script, library, order]
    run(words, tmp_path, env=os.environ | fabrics)


SLURM_CONF = """
ClusterName=shoal
SlurmctldHost=host0
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=host[0-1] CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(new_hosts, tmp_path, monkeypatch):
    """The prefix for its commands. It has no authentication, so it runs on test hosts alone."""
    if not shutil.which("slurmd"):
        pytest.skip("Slurm is not installed")
    hosts = new_hosts(2)
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(folder=tmp_path))
    # Test hosts have no cgroups. None is used, but slurmd would look for their version.
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    with contextlib.ExitStack() as stack:
        for host, daemon in ((hosts[0], "slurmctld"), (hosts[0], "slurmd"), (hosts[1], "slurmd")):
            stack.callback(kill_all_on, host)
            log = tmp_path / f"{daemon}-{host.name}.log"
            stack.enter_context(Process([*host.prefix, daemon, "-D"], log))
        eventually(lambda: hosts[0].run("sinfo", "-h", "-o", "%D %t") == "2 idle\n", 20)
        yield hosts[1].prefix


@pytest.mark.parametrize("nodes", [1, 2])
def test_srun(nodes, slurm, demo, tmp_path):
    check_launcher([*slurm, "srun", f"-N{nodes}", "-n2"], "srun", nodes, demo, tmp_path)


def test_srun_with_pmi_and_srun_of_shoal_run(slurm, tmp_path):
    output = run([*slurm, "srun", "--mpi=pmi2", "-N2", "-n3", *WITHOUT_TORCH], tmp_path)
    assert sorted(re.findall(r"<srun (\S+ \S+) on 2>", output)) == ["0/3 0/2", "1/3 1/2", "2/3 0/1"]
    output = run([*slurm, "srun", "-N2", "shoal", "run", "-n2", WITHOUT_TORCH[1]], tmp_path)
    assert sorted(re.findall(r"<torchrun (\d)/4 \S+ on 2>", output)) == list("0123")
