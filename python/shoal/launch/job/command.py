"""`shoal job`: its options, each checked against what Kubernetes and the operators accept."""

import argparse
import posixpath
import re
import sys
from collections.abc import Callable

from shoal._command import CommandError, positive_int, whole_number

DESCRIPTION = """Prints a manifest for `kubectl apply -f -`. COMMAND is what each rank runs, such as
`python train.py`; the manifest adds the launcher."""

_ACCELERATORS = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "kunlun": "kunlunxin.com/xpu"}
_LAUNCHERS = ("torchrun", "mpirun", "mpiexec", "srun", "deepspeed")
_MOST_RANKS = 65536
_MOST_BYTES = 100_000  # Linux takes 128 KiB in one argument, and an MPIJob's command is one.

_LABEL = "[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DOMAIN = rf"(?=[^/:]{{1,253}}([/:]|$)){_LABEL}(\.{_LABEL})*"
_RESOURCE = rf"{_DOMAIN}/[A-Za-z0-9]([-\w.]{{0,61}}[A-Za-z0-9])?"
_NUMBER = r"(?=[\d.]*[1-9])\d{1,15}(\.\d{1,3})?"
# The launchers and operators set these.
_RESERVED = (
    "PET_.*|(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|OMPI_COMM_WORLD_.*|TORCHELASTIC_RUN_ID"
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kind", required=True, choices=("pytorchjob", "mpijob", "trainjob"))
    add("--image", required=True, type=_matching(r"[\w.:/@\[\]-]{1,512}", "an image's name"))
    add("--nodes", required=True, type=positive_int, metavar="N", help="pods that run ranks")
    add(
        "--mpijob-version",
        choices=("v1", "v2beta1"),
        help="v1 is the training-operator's, and v2beta1 (the default) the mpi-operator's",
    )
    add(
        "--name",
        default="shoal",
        type=_matching(f"(?=[a-z]){_LABEL}", "lower-case letters, digits and -, from a letter"),
        help="(default: %(default)s)",
    )
    add("--namespace", type=_matching(_LABEL, "lower-case letters, digits and -"))
    add(
        "--ranks-per-node",
        type=positive_int,
        metavar="N",
        help="(default: one for each accelerator, or else 1)",
    )
    add("--cpu", type=_matching(f"{_NUMBER}m?", "CPUs, such as 16 or 500m"), help="for each node")
    add(
        "--memory",
        type=_matching(f"{_NUMBER}([KMGT]i|[kMGT])", "a size with its unit, such as 64Gi"),
        help="for each node",
    )
    add(
        "--accelerator",
        type=_resource,
        metavar="RESOURCE[=N]",
        help=f"for each node: a resource's name, or one of {', '.join(_ACCELERATORS)}",
    )
    add(
        "--rdma",
        type=_resource,
        action="append",
        default=[],
        metavar="RESOURCE[=N]",
        help="for each node, with the right to lock memory; can be repeated",
    )
    add(
        "--checkpoint-volume",
        type=_volume,
        metavar="CLAIM[:PATH]",
        help="a ReadWriteMany claim, mounted on every node (default path: /checkpoint)",
    )
    add(
        "--env",
        type=_variable,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="can be repeated",
    )
    add(
        "--restarts",
        type=whole_number(10_000),
        default=3,
        metavar="N",
        help="how many failures the job survives (default: %(default)s)",
    )
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def run(options: argparse.Namespace) -> None:
    from shoal.launch.job.manifests import Job, as_yaml, manifests_of

    if options.mpijob_version and options.kind != "mpijob":
        raise CommandError("--mpijob-version is for --kind mpijob")
    accelerators = [options.accelerator] if options.accelerator else []
    sizes = [("cpu", options.cpu), ("memory", options.memory), *accelerators, *options.rdma]
    if len(dict(sizes)) < len(sizes):
        raise CommandError("a resource is named twice")
    job = Job(
        name=options.name,
        namespace=options.namespace,
        image=options.image,
        command=_command(options.command),
        nodes=options.nodes,
        ranks_per_node=options.ranks_per_node or (accelerators[0][1] if accelerators else 1),
        resources={name: str(size) for name, size in sizes if size},
        locks_memory=bool(options.rdma),
        volume=options.checkpoint_volume,
        environment=dict(options.env),
        restarts=options.restarts,
    )
    if job.nodes * job.ranks_per_node > _MOST_RANKS:
        raise CommandError(f"a job has at most {_MOST_RANKS} ranks")
    manifests = manifests_of(job, options.kind, options.mpijob_version or "v2beta1")
    try:
        text = as_yaml(manifests)
    except UnicodeEncodeError as error:
        raise CommandError(f"a manifest is UTF-8, and {error.object!a} is not") from error
    sys.stdout.write(text)


def _command(words: list[str]) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words or not words[0]:
        raise CommandError("name the command after --, as in: -- python train.py")
    program = posixpath.basename(words[0])
    if program in _LAUNCHERS or [program, *words[1:2]] == ["shoal", "run"]:
        raise CommandError(
            f"the command starts with {program}, but the manifest adds the launcher. Give what "
            "each rank runs, as in: -- python train.py"
        )
    if sum(len(word.encode(errors="replace")) + 1 for word in words) > _MOST_BYTES:
        raise CommandError(f"the command is longer than {_MOST_BYTES:,} bytes")
    return ["python", *words] if program.endswith(".py") else words


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}")
        return text

    return parse


def _resource(text: str) -> tuple[str, int]:
    name, has_count, count = text.partition("=")
    parse = _matching(_RESOURCE, "a resource's name, such as nvidia.com/gpu or rdma/hca")
    return parse(_ACCELERATORS.get(name, name)), positive_int(count) if has_count else 1


def _volume(text: str) -> tuple[str, str]:
    claim, _, path = text.partition(":")
    path = posixpath.normpath(path or "/checkpoint")
    _matching(r"/[^:/][^:]*(?<!^/dev/shm)", "an absolute path of its own, with no colon")(path)
    return _matching(_DOMAIN, "a claim's name")(claim), path


def _variable(text: str) -> tuple[str, str]:
    _matching(r"(?s)[A-Za-z_]\w*=.*", "NAME=VALUE")(text)
    name, _, value = text.partition("=")
    if re.fullmatch(_RESERVED, name):
        raise argparse.ArgumentTypeError(f"{name} is set by the operator or the launcher")
    return name, value
