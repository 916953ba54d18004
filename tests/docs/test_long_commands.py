"""The manual's commands that start many ranks, or that build."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from launchers import kill_all_on, slurm_on
from samples import save_language_models
from snippets import ROOT, claim, runs

from benchmarks.hosts import write_remote_shell
from shoal._library import core

pytestmark = pytest.mark.long(suite="docs")

TRAIN = """
import sys, shoal, torch
shoal.init()
torch.distributed.all_reduce(ranks := torch.ones(1))
sys.stdout.write(f"<one of {ranks.item():g}>\\n")
"""
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
OPEN_MPI = AS_ROOT | {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


def number(command, *options):
    found = re.search(rf" (?:{'|'.join(options)}) (\d+)", command)
    return int(found[1]) if found else 1


def assert_one_job(output, ranks):
    assert re.findall(r"<one of (\d+)>", output) == [str(ranks)] * ranks, output


@pytest.fixture
def cluster(new_hosts, shell):
    """Makes hosts, with train.py. The first is also `a` and `HOST`, and the second `b`."""
    Path("package").mkdir()
    for script in ("train.py", "package/train.py"):
        Path(script).write_text(TRAIN)
    hosts = []

    def make(count):
        hosts.extend(new_hosts(max(count, 2)))
        names = f"{hosts[0].address} a HOST\n{hosts[1].address} b\n"
        for host in hosts:
            host.run("sh", "-c", "cat >> /etc/hosts", input=names)
        ssh = write_remote_shell(hosts, Path("rsh"))
        ssh.write_text(ssh.read_text().replace("host0)", "a)").replace("host1)", "b)"))
        return hosts[:count]

    yield make
    for host in hosts:
        kill_all_on(host)


@pytest.fixture
def checkout(shell):
    """Makes the current folder a fresh copy of the source."""
    ignored = shutil.ignore_patterns(".*", "build", "__pycache__")
    shutil.copytree(ROOT, ".", ignore=ignored, dirs_exist_ok=True)


def on_each_node(command, cluster, shell):
    hosts = cluster(number(command, "--nnodes"))
    commands = [command.replace("--node-rank 0", f"--node-rank {at}") for at in range(len(hosts))]
    return [shell(text, host.prefix) for text, host in zip(commands, hosts, strict=True)]


@runs("sh", r"^(python|torchrun|shoal run) .*\btrain\b")
def test_launchers(snippet, cluster, shell):
    nodes = on_each_node(snippet.text, cluster, shell)
    each = number(snippet.text, "-n", "--nproc-per-node")
    if snippet.text.startswith("shoal run") and " -n " not in snippet.text:
        each = torch.accelerator.device_count() or len(set(core.numa_nodes_of_cores(True)))
    assert_one_job("".join(node.succeed() for node in nodes), each * len(nodes))


@runs("sh", r"^mpirun .*python train\.py")
def test_mpirun(snippet, cluster, shell, tmp_path):
    first, _ = cluster(2)
    env = OPEN_MPI | {"PRTE_MCA_plm_ssh_agent": str(tmp_path / "rsh")}
    output = shell(snippet.text, first.prefix, **env).succeed()
    assert_one_job(output, number(snippet.text, "-np", "-n"))


@runs("sh", "^srun ")
def test_srun(snippet, cluster, shell, tmp_path):
    with slurm_on(hosts := cluster(2), tmp_path):
        assert_one_job(shell(snippet.text, hosts[0].prefix).succeed(), 8)


@runs("sh", r"^mpirun .*python script\.py")
def test_arrays_under_mpirun(snippet, cluster, shell):
    (script,) = claim("python", r"import numpy[\s\S]*from_env")
    Path("script.py").write_text(script.text + 'print(f"<one of {2 * x[0] + 1:g}>")')
    output = shell(snippet.text, cluster(1)[0].prefix, **OPEN_MPI).succeed()
    assert_one_job(output, number(snippet.text, "-n"))


@runs("sh", "-m shoal doctor")
def test_the_doctor_on_links(snippet, cluster, shell):
    nodes = on_each_node(snippet.text, cluster, shell)
    for node in nodes:
        node.wait(300)
    output = "".join(node.output for node in nodes)
    assert "tcp/eth0" in output and all(f"host{at}" in output for at in range(len(nodes))), output


@runs("sh", r"examples/finetune\.py")
def test_fine_tuning(snippet, checkout, cluster, shell):
    save_language_models()
    shutil.copy(ROOT / "README.md", "notes.txt")
    shell(snippet.text, cluster(1)[0].prefix).succeed()
    assert Path("tuned/model.safetensors").exists()


@runs("sh", "^shoal bench ")
def test_bench(snippet, shell):
    assert "all_reduce" in shell(snippet.text).succeed()


@runs("sh", "^shoal generate ")
def test_generate(snippet, shell):
    save_language_models()
    assert "tokens/s" in shell(snippet.text).succeed()


@runs("sh", '^make bench ARGS="')
def test_the_benchmarks_take_the_options(snippet, shell):
    words = shlex.split(snippet.text)[2].removeprefix("ARGS=")
    parse = "python -c 'from benchmarks.__main__ import _parse_options; _parse_options()'"
    shell(f"{parse} {words}", PYTHONPATH=str(ROOT)).succeed()


CPP_COMMANDS = claim("sh", "^cmake |fit_line")


def test_the_cpp_library_and_its_example(checkout, cluster, shell):
    (host,) = cluster(1)
    for snippet in CPP_COMMANDS:
        output = shell(snippet.text, host.prefix, **OPEN_MPI).succeed(1200)
    assert "y = 3x + 2 (ranks: 4" in output


@pytest.mark.skipif(not shutil.which("docker"), reason="Docker is not installed")
@runs("sh", "^docker build ")
def test_the_image(snippet, checkout, shell):
    shell(snippet.text).succeed(3600)
    assert shell("docker run --rm shoal shoal --version").succeed().startswith("shoal 0")
