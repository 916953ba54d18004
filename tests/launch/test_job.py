"""`shoal job`. tests/cluster has a real API server read its manifests, and runs their commands."""

import json
import random
import subprocess
import sys

import pytest
from operators import EVERY_OPTION, KINDS, TRICKY, deploy, shoal_job

every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
@pytest.mark.parametrize("nodes", [1, 3])
def test_every_option_reaches_the_pods_that_run_ranks(kind, nodes):
    deployment = deploy(shoal_job(kind, *EVERY_OPTION, "--", "train.py", nodes=nodes))
    pods = [pod for pod in deployment.pods if pod.runs_ranks]
    assert (len(pods), deployment.failures_survived) == (nodes, 5)
    limits = {"nvidia.com/gpu": "8", "rdma/hca_a": "1", "rdma/hca_b": "2"}
    for pod in pods:
        assert pod.container["resources"] == {"limits": {"cpu": "15.5", "memory": "64Gi", **limits}}
        assert pod.container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        assert pod.container["volumeMounts"][-1]["mountPath"] == "/mnt/runs"
        assert pod.spec["volumes"][-1]["persistentVolumeClaim"] == {"claimName": "runs"}
        assert (pod.environment["A"], pod.environment["B"]) == ("1", "")
    first = deployment.pods[0]
    assert " ".join(first.command).endswith("python train.py")
    if first.runs_ranks:
        assert first.given["PET_NPROC_PER_NODE"] == "4"
    else:
        assert f"-np {4 * nodes} " in " ".join(first.command) and "resources" not in first.container
        assert deployment.hostfile.count("slots=4") == nodes


@every_kind
def test_a_plain_job_asks_for_no_privilege(kind):
    text = shoal_job(kind, "--restarts=0", "--", "true")
    assert deploy(text).failures_survived == 0
    assert "securityContext" not in text and "namespace" not in text


@pytest.mark.parametrize(
    ("given", "name"),
    [("amd", "amd.com/gpu"), ("kunlun", "kunlunxin.com/xpu"), ("baidu.com/xpu", "baidu.com/xpu")],
)
def test_one_rank_for_each_accelerator(given, name):
    pod = deploy(shoal_job("trainjob", f"--accelerator={given}=2", "--", "true")).pods[0]
    assert pod.container["resources"]["limits"] == {name: "2"}
    assert pod.given["PET_NPROC_PER_NODE"] == "2"


@every_kind
def test_words_stay_text(kind):
    draw = random.Random(0)
    words = TRICKY + ["".join(draw.choices(TRICKY, k=3)) for _ in range(200)]
    variables = {"A": "a", **{f"V{at}": word for at, word in enumerate(TRICKY)}}
    echo = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    options = [f"--env={name}={value}" for name, value in variables.items()]
    pod = deploy(shoal_job(kind, *options, "--", *echo, *words)).pods[0]
    assert variables.items() <= pod.environment.items()
    rank = pod.command[4:] if pod.runs_ranks else pod.command[-3:]
    assert json.loads(subprocess.check_output(rank)) == words


@every_kind
def test_the_longest_name_that_fits(kind):
    for letters in range(63, 0, -1):
        try:
            text = shoal_job(kind, "--name", "a" * letters, "--", "true", nodes=11)
            break
        except SystemExit:
            continue
    assert letters >= 47 and len(deploy(text).pods) >= 11


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--"], "name the command"),
        (["--", "torchrun", "train.py"], "adds the launcher"),
        (["--", "shoal", "run", "train.py"], "adds the launcher"),
        (["--", "echo", "x" * 200_000], "longer than"),
        (["--", "echo", "\udcff"], "UTF-8"),
        (["--name=My_Job"], "lower-case"),
        (["--name=1st"], "from a letter"),
        (["--namespace=a\nb"], "lower-case"),
        (["--image=a b"], "image's name"),
        (["--memory=64"], "with its unit"),
        (["--memory=64GB"], "64Gi"),
        (["--cpu=0"], "CPUs"),
        (["--accelerator=gpu"], "nvidia.com/gpu"),
        (["--accelerator=nvidia=0.5"], "whole number"),
        (["--rdma=rdma/a", "--rdma=rdma/a", "--", "true"], "twice"),
        (["--checkpoint-volume=runs:relative"], "absolute path"),
        (["--checkpoint-volume=runs:/dev/shm/"], "of its own"),
        (["--checkpoint-volume=/runs"], "claim's name"),
        (["--env=A"], "NAME=VALUE"),
        (["--env=PET_NNODES=3"], "set by the operator"),
        (["--restarts=-1"], "whole number"),
        (["--ranks-per-node=40000", "--", "true"], "at most 65536"),
        (["--mpijob-version=v1", "--", "true"], "is for --kind mpijob"),
    ],
)
def test_bad_options_are_explained(capsys, words, cause):
    with pytest.raises(SystemExit):
        shoal_job("pytorchjob", *words)
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_it_imports_nothing_slow():
    code = """
import sys, shoal.cli
shoal.cli.main("job --kind trainjob --image a --nodes 2 -- true".split())
assert not {"torch", "numpy", "rich"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
