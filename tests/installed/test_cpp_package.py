"""The installed C++ package, as a project outside the source tree uses it under mpirun."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.hosts import write_remote_shell
from benchmarks.mpi_libraries import LIBRARIES, prefix_of

ROOT = Path(__file__).parents[2]

CASES_TARGET = """
add_executable(from_mpi_cases from_mpi_cases.cpp)
target_link_libraries(from_mpi_cases PRIVATE shoal::shoal MPI::MPI_CXX)
"""


def run(*command, env=None):
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Moved after it is installed, as a package manager would."""
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", ROOT / "build/python", "--component=cpp", "--prefix", folder / "old")
    return (folder / "old").rename(folder / "shoal")


@pytest.fixture(scope="module", params=LIBRARIES)
def mpi(request):
    if not prefix_of(request.param).exists():
        pytest.skip(f"needs `make build/peers/{request.param}/installed`")
    return request.param


@pytest.fixture(scope="module")
def programs(installed, mpi, tmp_path_factory):
    source = tmp_path_factory.mktemp("project") / "source"
    shutil.copytree(ROOT / "examples/cpp", source)
    shutil.copy(Path(__file__).with_name("from_mpi_cases.cpp"), source)
    with open(source / "CMakeLists.txt", "a") as file:
        file.write(CASES_TARGET)
    build = source.with_name("build")
    places = [f"-DCMAKE_PREFIX_PATH={installed}", f"-DMPI_HOME={prefix_of(mpi)}"]
    run("cmake", "-S", source, "-B", build, "-G", "Ninja", *places)
    run("cmake", "--build", build)
    return build


def mpirun(mpi, ranks, program):
    library = LIBRARIES[mpi]
    command = library.command(ranks, bound=False)
    return run(*command, program, env=library.environment)


def test_the_package_names_no_path_of_its_build(installed):
    files = [*installed.rglob("*.cmake"), *installed.rglob("*.h")]
    assert len(files) > 10
    assert [file for file in files if str(ROOT) in file.read_text()] == []
    libraries = run("ldd", *installed.rglob("libshoal.so"))
    assert [name for name in ("torch", "libpython", "libmpi") if name in libraries] == []


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_example(programs, mpi, ranks):
    assert f"y = 3x + 2 (ranks: {ranks}, nodes: 1)\n" in mpirun(mpi, ranks, programs / "fit_line")


def test_the_example_on_two_hosts(programs, mpi, new_hosts, tmp_path):
    hosts = new_hosts(2)
    shell = str(write_remote_shell(hosts, tmp_path / "shell"))
    slots = ",".join(f"{host.name}:2" for host in hosts)
    options, env = {
        "mpich": (["-launcher", "rsh", "-launcher-exec", shell, "-hosts", slots], {}),
        "openmpi": (
            ["--allow-run-as-root", "--bind-to", "none", "--host", slots],
            {"PRTE_MCA_plm_ssh_agent": shell, "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp"},
        ),
    }[mpi]
    launcher = [*hosts[0].prefix, prefix_of(mpi) / "bin/mpiexec", *options, "-n", "4"]
    output = run(*launcher, programs / "fit_line", env=env | {"UCX_TLS": "tcp,self"})
    assert "y = 3x + 2 (ranks: 4, nodes: 2)\n" in output


def test_from_mpi(programs, mpi):
    seen = {}
    lines = mpirun(mpi, 3, programs / "from_mpi_cases").splitlines()
    for case, _, outcome in sorted(line.split("|") for line in lines if "|" in line):
        seen.setdefault(case, []).append(outcome)

    assert seen["self"] == ["0", "1", "2"]
    assert seen["halves"] == ["20", "1", "20"]
    assert seen["after MPI"] == ["012"] * 3
    assert "not every rank" in seen["absent"][0]
    complaints = {
        "too early": "between MPI_Init and MPI_Finalize",
        "null": "MPI_COMM_NULL",
        "bridge": "intercommunicator",
        "one fails": 'SHOAL_SPLIT is "many"',
    }
    for case, words in complaints.items():
        assert [words in outcome for outcome in seen[case]] == [True] * 3, seen[case]
    assert seen["one fails"][0].startswith("rank 1 could not join")
