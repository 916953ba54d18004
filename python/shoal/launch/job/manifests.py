"""One job, as each of Kubeflow's operators wants it described."""

import re
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from shoal._command import CommandError

Manifest = dict[str, Any]

_LONGEST_HOST_NAME = 63


class Job(NamedTuple):
    name: str
    namespace: str | None
    image: str
    command: list[str]
    nodes: int
    ranks_per_node: int
    resources: dict[str, str]
    locks_memory: bool
    volume: tuple[str, str] | None  # A claim and its path.
    environment: dict[str, str]
    restarts: int


def manifests_of(job: Job, kind: str, mpijob_version: str) -> list[Manifest]:
    # The longest ending of a pod's name. A batch Job gives its pods five more letters.
    last = job.nodes - 1
    endings = {"pytorchjob": f"-worker-{last}", "trainjob": f"-node-0-{last}-xxxxx"}
    room = _LONGEST_HOST_NAME - len(endings.get(kind, "-launcher-xxxxx"))
    if len(job.name) > room:
        raise CommandError(f"--name has {len(job.name)} letters, and its pods leave it {room}")
    if kind == "mpijob":
        return [_mpi_job(job, mpijob_version)]
    return [_pytorch_job(job)] if kind == "pytorchjob" else _train_job(job)


def _pytorch_job(job: Job) -> Manifest:
    pod = _node_pod(job, "pytorch", _shoal_run(job))
    replicas = {"Master": _replicas(job, 1, pod)}
    if job.nodes > 1:
        replicas["Worker"] = _replicas(job, job.nodes - 1, pod)
    spec = {
        "nprocPerNode": str(job.ranks_per_node),
        # A failure restarts every pod's container.
        "runPolicy": _restart_budget(job, job.nodes),
        "pytorchReplicaSpecs": replicas,
    }
    return _manifest(job, "kubeflow.org/v1", "PyTorchJob", spec)


def _mpi_job(job: Job, version: str) -> Manifest:
    mpirun = [
        *("mpirun", "--allow-run-as-root", "-np", str(job.nodes * job.ranks_per_node)),
        # shoal.init() gives each rank its share of the cores, where mpirun may give it one.
        *("--bind-to", "none"),
        # Only the launcher is sure to be able to start processes in other pods.
        *("--mca", "plm_rsh_no_tree_spawn", "1"),
        # sshd passes on none of its container's environment.
        *(word for name in {"PATH": "", **job.environment} for word in ("-x", name)),
        # As one word, so that mpirun takes no argument for an option of its own, or for its ":".
        *("sh", "-c", f"exec {shlex.join(job.command)}"),
    ]
    launcher = _replicas(job, 1, _pod([_container(job, "launcher", mpirun)]))
    # With no command, the operator gives a worker the one that its launcher needs.
    workers = _replicas(job, job.nodes, _node_pod(job, "worker", ()))
    spec: Manifest = {"slotsPerWorker": job.ranks_per_node}
    if version == "v1":
        # A failure restarts the launcher's container, and at most one worker's.
        spec["runPolicy"] = _restart_budget(job, 2)
    else:
        # The launcher is a batch Job, which counts failed pods.
        launcher["restartPolicy"] = "Never"
        spec["runPolicy"] = {"backoffLimit": job.restarts}
        spec |= {"mpiImplementation": "OpenMPI", "launcherCreationPolicy": "WaitForWorkersReady"}
    spec["runPolicy"]["cleanPodPolicy"] = "Running"
    spec["mpiReplicaSpecs"] = {"Launcher": launcher, "Worker": workers}
    return _manifest(job, f"kubeflow.org/{version}", "MPIJob", spec)


def _train_job(job: Job) -> list[Manifest]:
    """With a runtime of its own, since volumes, capabilities and restarts are a runtime's."""
    version = "trainer.kubeflow.org/v1alpha1"
    pod = _node_pod(job, "node", _shoal_run(job))
    pod["spec"]["restartPolicy"] = "Never"
    nodes = {
        "metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}},
        # One failed pod fails the batch Job, and the JobSet then makes all of them again.
        "spec": {"backoffLimit": 0, "template": pod},
    }
    job_set = {
        "failurePolicy": {"maxRestarts": job.restarts},
        "replicatedJobs": [{"name": "node", "template": nodes}],
    }
    runtime = {"mlPolicy": {"numNodes": job.nodes, "torch": {}}, "template": {"spec": job_set}}
    spec = {
        "runtimeRef": {"kind": "TrainingRuntime", "name": job.name},
        "trainer": {"numNodes": job.nodes, "numProcPerNode": job.ranks_per_node},
    }
    return [
        _manifest(job, version, "TrainingRuntime", runtime),
        _manifest(job, version, "TrainJob", spec),
    ]


def _shoal_run(job: Job) -> list[str]:
    return ["shoal", "run", "--no-python", "--", *job.command]


def _manifest(job: Job, version: str, kind: str, spec: Manifest) -> Manifest:
    metadata = {"name": job.name} | ({"namespace": job.namespace} if job.namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _replicas(job: Job, count: int, pod: Manifest) -> Manifest:
    policy = "OnFailure" if job.restarts else "Never"
    return {"replicas": count, "restartPolicy": policy, "template": pod}


def _restart_budget(job: Job, containers_a_failure: int) -> Manifest:
    """The training-operator fails a job when its containers' restarts add up to the limit."""
    return {"backoffLimit": job.restarts * containers_a_failure + 1 if job.restarts else 0}


def _pod(containers: list[Manifest], **spec: Any) -> Manifest:
    # A sidecar would never let the job finish, and ranks connect on ports that no mesh knows.
    metadata = {"annotations": {"sidecar.istio.io/inject": "false"}}
    return {"metadata": metadata, "spec": {"containers": containers, **spec}}


def _node_pod(job: Job, name: str, command: Sequence[str]) -> Manifest:
    container = _container(job, name, command)
    if job.resources:
        container["resources"] = {"limits": job.resources}  # Requests default to the limits.
    if job.locks_memory:
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    # Shoal needs no /dev/shm, but DataLoader workers and NCCL outgrow a container's 64 MB.
    volumes: list[Manifest] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    container["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    if job.volume:
        claim, path = job.volume
        volumes.append({"name": "checkpoint", "persistentVolumeClaim": {"claimName": claim}})
        container["volumeMounts"].append({"name": "checkpoint", "mountPath": path})
    return _pod([container], volumes=volumes)


def _container(job: Job, name: str, command: Sequence[str]) -> Manifest:
    container: Manifest = {"name": name, "image": job.image}
    if command:
        container["command"] = [_literal(word) for word in command]
    if job.environment:
        container["env"] = [
            {"name": variable, "value": _literal(value)}
            for variable, value in job.environment.items()
        ]
    return container


def _literal(text: str) -> str:
    """The kubelet would put a variable's value in place of $(NAME)."""
    return text.replace("$", "$$")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quotes more than PyYAML would: Kubernetes reads `n` as false, and `1e3` as a number."""
        text.encode()  # Bytes that were not UTF-8 have no spelling in YAML.
        is_plain = re.fullmatch(r"(?![ynYN]$)(-{0,2}[A-Za-z]|/)[-\w./]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def as_yaml(manifests: list[Manifest]) -> str:
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=10**9)
