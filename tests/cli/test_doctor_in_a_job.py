"""`shoal doctor` under a launcher."""

import io
import json
import os
import re
from contextlib import redirect_stdout

from ranks import run_ranks

from shoal.cli import main


def doctor(rank, size, options=(), roots=None):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size)}
    os.environ |= {"SHOAL_SYSTEM_ROOT": roots[rank]} if roots else {}
    with redirect_stdout(io.StringIO()) as output:
        return main(["doctor", *options]), output.getvalue()


def test_torchrun_tests_the_links_of_each_rank(run_python, torchrun, monkeypatch):
    monkeypatch.setenv("SHOAL_SPLIT", "0,1,0")
    finished = run_python(*torchrun(3), "-m", "shoal", "doctor", "--json")
    report = json.loads(finished.stdout)
    assert finished.returncode == bool(report["problems"])
    assert [node["ranks"] for node in report["nodes"]] == [[0, 2], [1]]
    assert [link["ranks"] for link in report["links"]] == [[0, 1], [2, 1]]
    for link in report["links"]:
        assert all("/" in transport for transport in link["transports"])
        assert min(link["latency_us"], *link["gb_per_s"]) > 0


def test_a_node_with_a_rate_limit_is_named(new_hosts):
    hosts = new_hosts(3)
    hosts[1].limit_rate(100_000_000)
    (status, text), *others = run_ranks(doctor, 3, hosts=hosts)
    assert status == 1 and others == [(0, "")] * 2
    found = re.search(r"node 1 \(host1\) sends slowly with each of 2 peers: at best (\S+) GB", text)
    assert found and float(found[1]) < 0.02, text
    assert text.count("tcp/eth0\n") == 3


def test_a_problem_is_listed_once_with_its_nodes(tmp_path):
    port = tmp_path / "faulty/sys/class/infiniband/mlx5_0/ports/1"
    port.mkdir(parents=True)
    (port / "state").write_text("1: DOWN\n")
    roots = [str(tmp_path), str(tmp_path / "faulty"), str(tmp_path / "faulty")]
    (status, output), *_ = run_ranks(doctor, 3, nodes=[0, 1, 2], options=["--json"], roots=roots)
    report = json.loads(output)
    (problem,) = (problem for problem in report["problems"] if "is DOWN" in problem["what"])
    assert status == 1 and problem["nodes"] == [node["name"] for node in report["nodes"][1:]]


def test_a_job_that_cannot_start_still_gets_its_report(run_python, torchrun, monkeypatch, tmp_path):
    monkeypatch.setenv("SHOAL_SPLIT", "2")
    monkeypatch.setenv("SHOAL_REQUIRE_RDMA", "1")
    monkeypatch.setenv("SHOAL_SYSTEM_ROOT", str(tmp_path))
    finished = run_python(*torchrun(2), "-m", "shoal", "doctor", "--json")
    assert finished.returncode == 1
    assert "no RDMA device" in json.loads(finished.stdout)["problems"][-1]["what"]
