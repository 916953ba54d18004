"""A real kube-apiserver with Kubeflow's CRDs, from the folder that CRDS names, reads each kind."""

import contextlib
import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml
from launchers import PEERS, Process, eventually
from operators import EVERY_OPTION, KINDS, TRICKY, deploy, shoal_job

from benchmarks.hosts import make_hosts, why_no_hosts

pytestmark = [
    pytest.mark.long(suite="kubernetes"),
    pytest.mark.skipif(not os.environ.get("CRDS"), reason="CRDS names no folder of CRDs"),
]

PROGRAMS = PEERS / "kubernetes/bin"
SERVER = "https://127.0.0.1:6443"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not PROGRAMS.exists():
        pytest.skip("`make test-long SUITE=kubernetes` has not installed the server")
    if reason := why_no_hosts():
        pytest.skip(reason)
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    server = [
        *(PROGRAMS / "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
        *("--bind-address=127.0.0.1", "--authorization-mode=RBAC", f"--cert-dir={folder}"),
        *(f"--service-account-{part}-file={folder}/key" for part in ("key", "signing-key")),
        *(f"--service-account-issuer={SERVER}", f"--token-auth-file={folder}/tokens.csv"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--service-cluster-ip-range=10.0.0.0/24", "--disable-admission-plugins=ServiceAccount"),
        "--allow-privileged=false",
    ]
    with make_hosts(1) as (host,), contextlib.ExitStack() as stack:
        for words in ([PROGRAMS / "etcd", f"--data-dir={folder}/data"], server):
            stack.enter_context(Process([*host.prefix, *words], folder / "log"))
        client = [
            *(*host.prefix, PROGRAMS / "kubectl", "--kubeconfig=/dev/null", f"--server={SERVER}"),
            *(f"--token={token}", f"--certificate-authority={folder}/apiserver.crt"),
        ]

        def call(*words, text="", check=True):
            cache = f"--cache-dir={folder}/{secrets.token_hex()}"  # The CRDs change.
            done = subprocess.run(
                [*client, cache, *words], input=text, capture_output=True, text=True
            )
            assert not check or (done.returncode, done.stderr) == (0, "")
            return done

        eventually(lambda: call("get", "--raw=/readyz", check=False).returncode == 0)
        call("create", "namespace", "team")
        yield call


@pytest.fixture(scope="module")
def definitions():
    """The file of each apiVersion and kind."""
    files = {}
    for path in Path(os.environ["CRDS"]).rglob("*.yaml"):
        spec = yaml.load(path.read_text(), yaml.CSafeLoader)["spec"]
        for version in spec["versions"]:
            files[f"{spec['group']}/{version['name']}", spec["names"]["kind"]] = path
    return files


@pytest.mark.parametrize("kind", KINDS)
def test_strict_validation(kind, kubectl, definitions):
    plain = shoal_job(kind, "--", "train.py", nodes=1)
    variables = [f"--env=V{at}={word}" for at, word in enumerate(TRICKY)]
    full = shoal_job(kind, *EVERY_OPTION, *variables, "--", "train.py", *TRICKY)
    files = [
        f"-f={definitions[one['apiVersion'], one['kind']]}" for one in yaml.safe_load_all(full)
    ]
    kubectl("create", *files)
    apply = ["apply", "--validate=strict", "-f=-"]
    eventually(
        lambda: (
            kubectl("get", "-f=-", "--ignore-not-found", text=plain, check=False).returncode == 0
        )
    )

    for text in (plain, full):
        kubectl(*apply, text=text)
        # Kubernetes reads YAML in its own way, and must have found the same text.
        stored = json.loads(kubectl("get", "-f=-", "-o=json", text=text).stdout)
        for ours, theirs in zip(
            yaml.safe_load_all(text), stored.get("items", [stored]), strict=True
        ):
            assert is_within(ours, theirs)
        # A CRD knows only the shape of a pod. The rules for real pods are stricter.
        for pod in deploy(text).pods:
            metadata = {"name": pod.name.split(".")[0], "namespace": "team"}
            as_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod.spec}
            kubectl(*apply, "--dry-run=server", text=json.dumps(as_pod))

    misspelt = kubectl(*apply, text=full.replace("volumeMounts", "volumeMount"), check=False)
    assert "unknown field" in misspelt.stderr
    kubectl("delete", *files)  # Both MPIJobs' CRDs have one name.


def is_within(ours, theirs):
    """The server adds defaults."""
    if isinstance(ours, dict):
        return all(key in theirs and is_within(value, theirs[key]) for key, value in ours.items())
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(is_within, ours, theirs))
    return ours == theirs
