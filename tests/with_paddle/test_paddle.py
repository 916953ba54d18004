"""Real PaddlePaddle, on a wheel that was built without torch."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.mpi_libraries import LIBRARIES
from tests.docs.snippets import claim

pytestmark = [
    pytest.mark.long(suite="paddle"),
    pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="Paddle is not installed"),
]

ROOT = Path(__file__).parents[2]
MPICH = LIBRARIES["mpich"]


def run(*command, path=ROOT):
    extra = {"PYTHONPATH": str(path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command,
        env=os.environ | MPICH.environment | extra,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_wheel_needs_no_torch():
    assert importlib.util.find_spec("torch") is None
    needs = [need for need in importlib.metadata.requires("shoal") if need.startswith("torch")]
    assert needs and all("; extra == " in need for need in needs)
    files = [str(file) for file in importlib.metadata.files("shoal")]
    assert [file for file in files if "_torch." in file or file.endswith((".h", ".cmake"))] == []


def test_the_doctor_does_not_ask_for_torch():
    command = [sys.executable, "-m", "shoal", "doctor", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert "PyTorch" not in str(report["problems"])


def test_a_torch_that_is_installed_later_is_left_alone(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.16.0'")
    script = """
import torch, shoal
shoal.Communicator.from_env().barrier()
try:
    shoal.empty
except ImportError as error:
    print(error)
"""
    assert "built without torch" in run(sys.executable, "-c", script, path=tmp_path)


@pytest.mark.parametrize("check", ["collectives", "sharded_training", "from_mpi4py"])
def test_on_three_ranks(check):
    script = Path(__file__).with_name("on_each_rank.py")
    run(*MPICH.command(3, bound=False), sys.executable, script, check)


def test_the_example_gives_the_losses_of_one_process():
    example = [sys.executable, ROOT / "examples/paddle_sharded.py"]
    alone, together = (
        [float(line.split()[-1]) for line in run(*launcher, *example).splitlines()]
        for launcher in ([], MPICH.command(2, bound=False))
    )
    assert together == pytest.approx(alone, rel=0.01)
    assert alone[-1] < alone[0] * 0.6


UNDER_PADDLES_LAUNCHER = """
import paddle, pytest, shoal

with pytest.raises(shoal.Error, match="from_all_gather"):
    shoal.Communicator.from_env()

{manual}
comm.reduce_scatter(paddle.arange(2.0), mine := paddle.empty([1]))
print("mine:", mine.item())
"""


def test_beside_paddles_own_group(new_hosts, tmp_path):
    (host,) = new_hosts(1)
    (manual,) = claim("python", "import paddle")
    (script := tmp_path / "script.py").write_text(UNDER_PADDLES_LAUNCHER.format(manual=manual.text))
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--nproc_per_node=2"]
    run(*host.prefix, "env", "GLOO_SOCKET_IFNAME=eth0", *launcher, f"--log_dir={tmp_path}", script)
    for rank in range(2):
        assert f"mine: {2.0 * rank}" in (tmp_path / f"workerlog.{rank}").read_text()
