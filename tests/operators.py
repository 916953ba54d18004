"""What Kubeflow's operators make of a manifest, and what their webhooks demand of it.

It follows training-operator 1.9.4, mpi-operator 0.8.2 and Trainer 2.3.0.
"""

import contextlib
import io
import re
from dataclasses import dataclass

import yaml

from shoal.cli import main

KINDS = {
    "pytorchjob": ["--kind", "pytorchjob"],
    "mpijob-v1": ["--kind", "mpijob", "--mpijob-version", "v1"],
    "mpijob-v2beta1": ["--kind", "mpijob"],
    "trainjob": ["--kind", "trainjob"],
}
EVERY_OPTION = [
    *("--name=my-job", "--namespace=team", "--ranks-per-node=4", "--cpu=15.5", "--memory=64Gi"),
    *("--accelerator=nvidia=8", "--rdma=rdma/hca_a", "--rdma=rdma/hca_b=2", "--restarts=5"),
    *("--checkpoint-volume=runs:/mnt/runs", "--env=A=1", "--env=B="),
]
# What YAML, the kubelet, a shell, mpirun or torchrun would each take for more than text.
TRICKY = [
    *("y", "N", "no", "Off", "null", "~", "1e3", "0o17", "0x1f", "1_000", "12:30", ".5", "", " "),
    *("a: b", "# c", "- d", "{e}", "*f", "&g", "!h", "'", '"', "\\", "---", "=", "<<", "é😀"),
    *("a\nb", "\t", "\x85\u2028\x7f", "2001-01-01", "$(A)", "$$", "$A", "${local_rank}", "`id`"),
    *("; exit 1", ":", "--", "--mca", "-n", "--help"),
]


def shoal_job(kind, *words, nodes=2):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        status = main(
            ["job", *KINDS[kind], "--image=shoal:1", f"--nodes={nodes}", *map(str, words)]
        )
    if status:
        raise SystemExit(status)
    return text.getvalue()


@dataclass
class Pod:
    name: str
    spec: dict
    restart_policy: str
    given: dict  # The operator's variables.
    runs_ranks: bool = True

    @property
    def container(self):
        (container,) = self.spec["containers"]
        return container

    @property
    def environment(self):
        own = {}
        for variable in self.container.get("env", []):
            own[variable["name"]] = _expand(variable["value"], own)
        return own | self.given

    @property
    def command(self):
        return [_expand(word, self.environment) for word in self.container.get("command", [])]


@dataclass
class Deployment:
    pods: list[Pod]
    failures_survived: int
    hostfile: str = ""


def deploy(text, mpi_folder="/etc/mpi"):
    """Asserts that the webhooks admit the manifest. An MPIJob's launcher is the first pod."""
    *runtimes, job = yaml.safe_load_all(text)
    name, spec = job["metadata"]["name"], job["spec"]
    assert re.fullmatch("[a-z]([-a-z0-9]*[a-z0-9])?", name)
    if job["kind"] == "MPIJob":
        deployment = _mpi_job(job, mpi_folder)
    elif job["kind"] == "PyTorchJob":
        deployment = _pytorch_job(name, spec)
    else:
        deployment = _train_job(job, *runtimes)
    for pod in deployment.pods:
        assert len(pod.name.split(".")[0]) <= 63 and pod.container["image"]
        assert pod.restart_policy in ("Never", "OnFailure")
        mounts = [mount["name"] for mount in pod.container.get("volumeMounts", [])]
        assert mounts == [volume["name"] for volume in pod.spec.get("volumes", [])]
    return deployment


def _expand(text, variables):
    """As the kubelet does."""
    return re.sub(
        r"\$\$|\$\((\w+)\)",
        lambda found: variables.get(found[1], found[0]) if found[1] else "$",
        text,
    )


def _pods(name, role, replicas, given):
    return [
        Pod(f"{name}-{role}-{at}", replicas["template"]["spec"], replicas["restartPolicy"], given)
        for at in range(replicas["replicas"])
    ]


def _torch_variables(pods, ranks_per_node, node, port):
    return {
        "PET_NNODES": str(len(pods)),
        "PET_NPROC_PER_NODE": str(ranks_per_node),
        "PET_NODE_RANK": str(node),
        "PET_MASTER_ADDR": pods[0].name,
        "PET_MASTER_PORT": port,
    }


def _restarts_within(spec, pod, containers_a_failure):
    if pod.restart_policy == "Never":
        return 0
    return (spec["runPolicy"]["backoffLimit"] - 1) // containers_a_failure


def _pytorch_job(name, spec):
    roles = spec["pytorchReplicaSpecs"]
    assert set(roles) <= {"Master", "Worker"} and roles["Master"]["replicas"] == 1
    assert all(replicas["replicas"] > 0 for replicas in roles.values())
    pods = [pod for role in sorted(roles) for pod in _pods(name, role.lower(), roles[role], {})]
    for node, pod in enumerate(pods):
        assert pod.container["name"] == "pytorch"
        pod.given = _torch_variables(pods, spec["nprocPerNode"], node, "23456") | {
            "PYTHONUNBUFFERED": "1",
            "MASTER_ADDR": pods[0].name,
            "MASTER_PORT": "23456",
            "RANK": str(node),
            "WORLD_SIZE": str(len(pods) * int(spec["nprocPerNode"])),
        }
    return Deployment(pods, _restarts_within(spec, pods[0], len(pods)))


def _mpi_job(job, folder):
    name, spec = job["metadata"]["name"], job["spec"]
    roles, slots = spec["mpiReplicaSpecs"], spec["slotsPerWorker"]
    assert set(roles) == {"Launcher", "Worker"} and roles["Launcher"]["replicas"] == 1
    hidden_gpus = {"NVIDIA_VISIBLE_DEVICES": "", "NVIDIA_DRIVER_CAPABILITIES": ""}
    given = hidden_gpus | {"OMPI_MCA_orte_default_hostfile": f"{folder}/hostfile"}
    (launcher,) = _pods(name, "launcher", roles["Launcher"], given)
    launcher.name, launcher.runs_ranks = f"{name}-launcher", False
    workers = _pods(name, "worker", roles["Worker"], {})
    assert not any(worker.command for worker in workers)  # Or there would be no sshd.
    if job["apiVersion"] == "kubeflow.org/v1":
        given |= {
            "OMPI_MCA_plm_rsh_agent": f"{folder}/kubexec.sh",
            "I_MPI_HYDRA_BOOTSTRAP": "rsh",
            "I_MPI_HYDRA_BOOTSTRAP_EXEC": f"{folder}/kubexec.sh",
        }
        survived = _restarts_within(spec, launcher, 2)
    else:
        assert spec["runPolicy"]["cleanPodPolicy"] in ("None", "Running", "All")
        given |= {
            "K_MPI_JOB_ROLE": "launcher",
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_orte_set_default_slots": str(slots),
            "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
        }
        for worker in workers:
            worker.name += f".{name}.{job['metadata'].get('namespace', 'default')}.svc"
            worker.given = {"K_MPI_JOB_ROLE": "worker"}
        survived = spec["runPolicy"]["backoffLimit"]
    hostfile = "".join(f"{worker.name} slots={slots}\n" for worker in workers)
    return Deployment([launcher, *workers], survived, hostfile)


def _train_job(job, runtime):
    name, trainer = job["metadata"]["name"], job["spec"]["trainer"]
    assert job["spec"]["runtimeRef"] == {"kind": runtime["kind"], "name": name}
    assert runtime["metadata"] == job["metadata"] and "torch" in runtime["spec"]["mlPolicy"]
    job_set = runtime["spec"]["template"]["spec"]
    (nodes,) = job_set["replicatedJobs"]
    labels = nodes["template"]["metadata"]["labels"]
    assert labels["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    assert nodes["name"] == "node" and nodes.get("replicas", 1) == 1
    assert nodes["template"]["spec"]["backoffLimit"] == 0
    spec = nodes["template"]["spec"]["template"]["spec"]
    pods = [
        Pod(f"{name}-node-0-{node}.{name}", spec, spec["restartPolicy"], {})
        for node in range(trainer["numNodes"])
    ]
    for node, pod in enumerate(pods):
        assert pod.container["name"] == "node"
        assert not any(variable.startswith("PET_") for variable in pod.environment)
        pod.given = _torch_variables(pods, trainer["numProcPerNode"], node, "29500")
    return Deployment(pods, job_set["failurePolicy"]["maxRestarts"])
