"""`shoal run`: its options, and the program that they name."""

import argparse
import os
import shutil
import sys
from collections.abc import Callable

from shoal._command import CommandError, positive_float, positive_int, whole_number

DESCRIPTION = """Starts a program's ranks on this machine, as one node of a job. Each option also
takes torchrun's or deepspeed's spelling, and defaults to Kubeflow's PET_* variable. Under srun or
mpirun, each of their processes is a node."""

_MOST_RANKS = 1024
_MOST_NODES = 65536


def add_options(parser: argparse.ArgumentParser) -> None:
    def add(
        *names: str, parse: Callable[[str], object], metavar: str, help: str, default: str = ""
    ) -> None:
        """The first long name gives the attribute and the variable."""
        long = next(name for name in names if name.startswith("--"))
        variable = "PET_" + long[2:].upper().replace("-", "_")
        value = os.environ.get(variable, "").strip() or default or None
        action = parser.add_argument(*names, type=parse, default=value, metavar=metavar, help=help)
        if "-" in long[2:]:
            alias = "--" + long[2:].replace("-", "_")
            parser.add_argument(
                alias,
                type=parse,
                dest=action.dest,
                default=argparse.SUPPRESS,
                help=argparse.SUPPRESS,
            )

    add(
        *("-n", "--nproc-per-node", "--num_gpus", "--num_accelerators"),
        parse=_rank_count,
        metavar="N",
        help="ranks on this node (default: one for each GPU, or else for each NUMA node)",
    )
    add("--nnodes", "--num_nodes", parse=_node_range, metavar="N", help="nodes (default: 1)")
    parser.add_argument(
        "--standalone",
        action="store_const",
        dest="nnodes",
        const=(1, 1),
        default=argparse.SUPPRESS,
        help="the same as --nnodes 1",
    )
    add("--node-rank", parse=whole_number(_MOST_NODES), metavar="I", help="this node's number")
    add("--master-addr", parse=str, metavar="HOST", help="where node 0 is")
    add("--master-port", parse=whole_number(65535), metavar="PORT", help="(default: 29500)")
    add(
        "--max-restarts",
        parse=whole_number(10**6),
        default="0",
        metavar="N",
        help="how often to start all ranks again after a failure (default: 0)",
    )
    add(
        "--rdzv-endpoint",
        parse=str,
        metavar="HOST:PORT",
        help="use torchrun's elastic rendezvous there; --nnodes may then be MIN:MAX",
    )
    parser.add_argument(
        "--timeout",
        type=positive_float,
        default=1800,
        metavar="SECONDS",
        help="how long to wait for the other nodes (default: %(default)s)",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("-m", "--module", action="store_true", help="PROGRAM is a Python module")
    kind.add_argument(
        "--no-python", "--no_python", action="store_true", help="PROGRAM is any executable"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM [ARGUMENT ...]")


def run(options: argparse.Namespace) -> None:
    kind, words = _program(options)
    from shoal.launch.run.agent import run_node

    run_node(options, kind, words)


def _rank_count(text: str) -> int | str:
    # -1 is deepspeed's "all of them".
    if text in ("auto", "gpu", "cpu", "-1"):
        return text
    if positive_int(text) > _MOST_RANKS:
        raise argparse.ArgumentTypeError(f"a node has at most {_MOST_RANKS} ranks")
    return int(text)


def _node_range(text: str) -> tuple[int, int]:
    least, most = map(positive_int, text.split(":", 1) if ":" in text else (text, text))
    if not least <= most <= _MOST_NODES:
        raise argparse.ArgumentTypeError(f"{text!r} is not N or MIN:MAX, up to {_MOST_NODES}")
    return least, most


def _program(options: argparse.Namespace) -> tuple[str, list[str]]:
    """Whether it is a "script", a "module" or an "executable", and its words."""
    words: list[str] = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise CommandError("name the program to run, as in: shoal run -n 2 train.py")
    if options.module:
        return "module", words
    path = shutil.which(words[0])
    # This very Python is better run by us, who then see the moment at which it raises.
    if path and len(words) > 1 and _is_this_python(path):
        if words[1] == "-m" and len(words) > 2:
            return "module", words[2:]
        return ("executable", words) if words[1].startswith("-") else _script(words[1:])
    if not options.no_python:
        return _script(words)
    if not path:
        raise CommandError(f"there is no executable {words[0]!r}")
    return "executable", words


def _script(words: list[str]) -> tuple[str, list[str]]:
    if not os.path.exists(words[0]):
        raise CommandError(
            f"there is no script {words[0]!r}. A module needs -m, and a command --no-python."
        )
    return "script", words


def _is_this_python(path: str) -> bool:
    # The folder tells virtual environments apart.
    return os.path.samefile(path, sys.executable) and os.path.samefile(
        os.path.dirname(path), os.path.dirname(sys.executable)
    )
