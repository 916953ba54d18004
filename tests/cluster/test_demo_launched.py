"""The demo, unchanged, under each real launcher."""

import os
import re
import sys
from pathlib import Path

import pytest
from launchers import NAMES, PEERS, mpirun, path_with, run, slurm_on

pytestmark = pytest.mark.long(suite="cluster")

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
def test_the_program_may_use_mpi_too(peer, order, new_hosts, tmp_path):
    (script := tmp_path / "both.py").write_text(USE_MPI_TOO)
    library = min((PEERS / peer / "lib").glob("libmpi.so.*"))
    fabrics = {"FI_PROVIDER_PATH": str(PEERS / "intelmpi/lib/libfabric")} if "intel" in peer else {}
    words = [*mpirun(peer, 2, new_hosts(2), tmp_path), sys.executable, script, library, order]
    run(words, tmp_path, env=os.environ | fabrics)


@pytest.fixture
def slurm(new_hosts, tmp_path):
    """The prefix for its commands."""
    with slurm_on(hosts := new_hosts(2), tmp_path):
        yield hosts[1].prefix


@pytest.mark.parametrize("nodes", [1, 2])
def test_srun(nodes, slurm, demo, tmp_path):
    check_launcher([*slurm, "srun", f"-N{nodes}", "-n2"], "srun", nodes, demo, tmp_path)


def test_srun_with_pmi_and_srun_of_shoal_run(slurm, tmp_path):
    output = run([*slurm, "srun", "--mpi=pmi2", "-N2", "-n3", *WITHOUT_TORCH], tmp_path)
    assert sorted(re.findall(r"<srun (\S+ \S+) on 2>", output)) == ["0/3 0/2", "1/3 1/2", "2/3 0/1"]
    output = run([*slurm, "srun", "-N2", "shoal", "run", "-n2", WITHOUT_TORCH[1]], tmp_path)
    assert sorted(re.findall(r"<torchrun (\d)/4 \S+ on 2>", output)) == list("0123")
