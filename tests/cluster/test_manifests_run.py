"""Each manifest's own command, on test hosts that have only what its operator gives a pod."""

import contextlib
import json
import shlex
import time

import pytest
from launchers import PEERS, Process, kill_all_on, path_with
from operators import KINDS, TRICKY, deploy, shoal_job

pytestmark = pytest.mark.long(suite="cluster")

every_kind = pytest.mark.parametrize("kind", KINDS)


class Cluster:
    """Stands in for the kubelet, DNS, and the way from an MPIJob's launcher to its workers."""

    def __init__(self, kind, manifest, new_hosts, folder, stack):
        self.kind, self.folder, self.stack = kind, folder, stack
        self.deployment = deploy(manifest, mpi_folder=folder)
        self.pods = self.deployment.pods
        self.hosts = new_hosts(len(self.pods))
        self.image = {"PATH": path_with(folder, PEERS / "openmpi4/bin"), "HOME": str(folder)}
        self.processes = {}
        self.failures = 0
        records = [f"{host.address} {pod.name}\n" for pod, host in self._placed()]
        for pod, host in self._placed():
            stack.callback(kill_all_on, host)
            name = pod.name.split(".")[0]
            known = f"127.0.0.1 localhost\n{host.address} {name}\n"
            # An MPIJob v1 has no Service.
            known += "" if kind == "mpijob-v1" else "".join(records)
            host.run("sh", "-c", f"hostname {name}; cat > /etc/hosts", input=known)
        (folder / "hostfile").write_text(self.deployment.hostfile)
        self._write_shell("kubexec.sh", lambda pod: self.image | pod.environment)
        # A login gets the system's PATH, where mpirun's helper is, and nothing of the container's.
        login = {"PATH": f"{PEERS / 'openmpi4/bin'}:/usr/bin:/bin", "HOME": str(folder)}
        self._write_shell("ssh", lambda pod: login)

    def _placed(self):
        return zip(self.pods, self.hosts, strict=True)

    def _write_shell(self, name, environment_of):
        lines = [
            "#!/bin/sh",
            'while :; do case "$1" in -o) shift 2;; -*) shift;; *) break;; esac; done',
        ]
        for pod, host in self._placed():
            words = shlex.join(self._within(host, environment_of(pod)))
            lines.append(f'[ "$1" = {pod.name} ] && shift && exec {words} sh -c "$*"')
        (self.folder / name).write_text("\n".join([*lines, "exit 255\n"]))
        (self.folder / name).chmod(0o755)

    @staticmethod
    def _within(host, environment):
        return [
            *host.prefix,
            "env",
            "-i",
            *(f"{name}={value}" for name, value in environment.items()),
        ]

    def start(self, at):
        pod = self.pods[at]
        if pod.command:
            words = [*self._within(self.hosts[at], self.image | pod.environment), *pod.command]
            self.processes[at] = self.stack.enter_context(Process(words, self.folder / "log"))

    def start_all(self):
        for at in reversed(range(len(self.pods))):
            self.start(at)
        return self.processes[0]

    def finish(self):
        """Restarts what fails as the manifest says, and returns every pod's output."""
        deadline = time.monotonic() + 150
        while self.processes[0].poll() != 0:
            assert time.monotonic() < deadline, self.processes[0].output
            time.sleep(0.05)
            failed = [at for at, process in self.processes.items() if process.poll()]
            if failed and self.kind == "trainjob":
                failed = range(len(self.pods))
            for at in failed:
                self.failures += at == 0
                assert self.failures <= self.deployment.failures_survived, self.processes[0].output
                kill_all_on(self.hosts[at])
            for at in failed:
                self.start(at)
        return [process.succeed() for process in self.processes.values()][-1]


@pytest.fixture
def apply(new_hosts, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda kind, *words: Cluster(
            kind, shoal_job(kind, *words), new_hosts, tmp_path, stack
        )


@every_kind
def test_it_trains_to_the_loss_of_a_local_run(kind, apply, demo):
    cluster = apply(kind, "--restarts=0", "--env=OMP_NUM_THREADS=1", "--", *demo.command)
    cluster.start_all()
    demo.check(cluster.finish())


@every_kind
def test_it_resumes_when_a_worker_is_killed(kind, apply, demo, tmp_path):
    volume = tmp_path / "volume"
    options = ["--restarts=1", "--env=OMP_NUM_THREADS=1", f"--checkpoint-volume=claim:{volume}"]
    cluster = apply(kind, *options, "--", *demo.command, "--checkpoint", volume)
    cluster.start_all().await_output("step    60")
    kill_all_on(cluster.hosts[-1])
    output = cluster.finish()
    assert cluster.failures == 1 and "Resuming after step 50" in output
    demo.check(output)


ECHO = """
import json, os, sys, shoal
comm = shoal.Communicator.from_env()
with open(f"{os.environ['OUT']}/{comm.rank}.json", "w") as file:
    json.dump([comm.size, comm.nodes, sys.argv[1:], dict(os.environ)], file)
"""


@every_kind
def test_arguments_and_variables_reach_every_rank_as_text(kind, apply, tmp_path):
    (script := tmp_path / "echo.py").write_text(ECHO)
    variables = {"OUT": str(tmp_path), "A": "a"} | {f"V{i}": word for i, word in enumerate(TRICKY)}
    options = [f"--env={name}={value}" for name, value in variables.items()]
    cluster = apply(kind, "--ranks-per-node=2", *options, "--", script, *TRICKY)
    cluster.start_all()
    cluster.finish()
    for rank in range(4):
        *seen, environment = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen == [4, 2, TRICKY]
        assert {name: environment.get(name) for name in variables} == variables
