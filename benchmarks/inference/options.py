"""The command line's say in the inference section."""

import argparse
from dataclasses import dataclass

from shoal._command import list_of, one_of

_CHOICES = {
    "models": ["362M", "1B"],
    "precisions": ["32", "16", "8"],
    "workloads": ["decode", "batch", "prompt", "context"],
}


@dataclass(frozen=True)
class InferenceOptions:
    models: list[str]
    precisions: list[str]
    workloads: list[str]

    @classmethod
    def of(cls, options: argparse.Namespace) -> "InferenceOptions":
        return cls(options.models, options.precisions, options.workloads)


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("inference", "--rounds and --shrink apply too.")
    for name, choices in _CHOICES.items():
        described = f"(default: {','.join(choices)})"
        group.add_argument(
            f"--{name}",
            type=list_of(one_of(choices)),
            default=choices,
            metavar="LIST",
            help=described,
        )
