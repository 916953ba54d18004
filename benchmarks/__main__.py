"""Prints the tables of docs/performance.md."""

import argparse
import platform
import re
import sys
from importlib.metadata import distributions
from pathlib import Path

from benchmarks.arrays import section as arrays
from benchmarks.collectives import against_mpi, memory, through_torch
from benchmarks.float8 import arithmetic, convergence, wire
from benchmarks.float8 import memory as float8_memory
from benchmarks.hosts import HostError
from benchmarks.inference import speed as inference
from benchmarks.inference.options import InferenceOptions, add_inference_options
from benchmarks.launch import start_up
from benchmarks.network import slow_link, two_hosts
from benchmarks.plan import BUILD, SUITES, Plan
from benchmarks.report import Targets
from benchmarks.training import checkpoint, engine, step, update
from benchmarks.training import memory as training_memory
from benchmarks.training.options import TrainingOptions, add_training_options
from benchmarks.wide import sections as wide
from shoal._command import list_of, one_of, positive_float, positive_int, run_command
from shoal.bench.cells import MAIN_COLLECTIVES
from shoal.bench.sizes import parse_size
from shoal.launch._spawn import usable_cores

_SECTIONS = {
    "mpi": against_mpi.run,
    "torch": through_torch.run_two_ranks,
    "arrays": arrays.run,
    "eight-ranks": through_torch.run_eight_ranks,
    "memory": memory.run,
    "step": step.run_gpt2,
    "heavy-step": step.run_compute_heavy,
    "small-tensors": step.run_small_tensors,
    "training-memory": training_memory.run,
    "update": update.run,
    "checkpoint": checkpoint.run,
    **engine.SECTIONS,
    "inference": inference.run,
    "float8-casts": arithmetic.run_casts,
    "float8-layer": arithmetic.run_layer,
    "float8-collectives": wire.run_collectives,
    "float8-step": wire.run_step,
    "float8-memory": float8_memory.run,
    "float8-convergence": convergence.run,
    "start-up": start_up.run,
    "network-mpi": two_hosts.run_against_mpi,
    "network-torch": two_hosts.run_through_torch,
    "slow-link-mpi": slow_link.run_against_mpi,
    "slow-link-torch": slow_link.run_through_torch,
    "network-step": two_hosts.run_step,
    **wide.SECTIONS,
}


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Times Shoal against its peers and prints Markdown. Lists take commas.",
    )
    lists = {"sections": list(_SECTIONS), "suites": list(SUITES), "collectives": MAIN_COLLECTIVES}
    for name, choices in lists.items():
        parser.add_argument(
            f"--{name}",
            type=list_of(one_of(choices)),
            default=choices,
            metavar="LIST",
            help=f"(default: {','.join(choices)})",
        )
    parser.add_argument(
        "--sizes", type=list_of(parse_size), metavar="LIST", help="in place of each suite's own"
    )
    parser.add_argument(
        "--seconds", type=positive_float, default=0.15, help="per figure (default: %(default)s)"
    )
    parser.add_argument(
        "--wide-ranks",
        type=list_of(positive_int),
        default=[2, 3, 5],
        metavar="LIST",
        help="for the wide sections (default: 2,3,5)",
    )
    add_training_options(parser)
    add_inference_options(parser)
    return parser.parse_args()


def _describe_machine() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    folders = [*sys.path, *map(str, BUILD.glob("peers/*"))]
    versions = [
        f"{name} {found.version}"
        for name in (
            "shoal",
            "torch",
            "torchao",
            "transformers",
            "deepspeed",
            "openmpi",
            "mpich",
            "mpi4py",
        )
        if (found := next(iter(distributions(name=name, path=folders)), None))
    ]
    return (
        f"{models[0] if models else platform.machine()}, {usable_cores()} cores, "
        f"Linux {platform.release()}; {', '.join(versions)}."
    )


def _run(options: argparse.Namespace) -> None:
    topics = TrainingOptions.of(options), InferenceOptions.of(options)
    cells = options.suites, options.collectives, options.sizes, options.seconds, options.wide_ranks
    plan = Plan(*cells, *topics)
    print(_describe_machine(), end="\n\n", flush=True)
    targets = Targets()
    for name in options.sections:
        print(f"Measuring {name}...", file=sys.stderr)
        try:
            _SECTIONS[name](plan, targets)
        except HostError as error:
            targets.add(f"section {name}", "a comparison", f"not run: {error}", met=False)
    targets.print()


if __name__ == "__main__":
    options = _parse_options()
    sys.exit(run_command(lambda: _run(options)))
