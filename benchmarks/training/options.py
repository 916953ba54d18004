"""The command line's say in the training sections."""

import argparse
from dataclasses import dataclass

from shoal._command import list_of, one_of, positive_int

PEERS = {"ddp": "DDP", "fsdp2": "FSDP2", "zero2": "DeepSpeed ZeRO-2"}
_BACKENDS = ["gloo", "shoal"]


@dataclass(frozen=True)
class TrainingOptions:
    peers: list[str]
    backends: list[str]
    ranks: list[int]
    rounds: int
    shrink: bool

    @classmethod
    def of(cls, options: argparse.Namespace) -> "TrainingOptions":
        peers = [peer for peer in options.peers if peer != "none"]
        return cls(peers, options.peer_backends, options.ranks, options.rounds, options.shrink)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training")
    group.add_argument(
        "--peers",
        type=list_of(one_of([*PEERS, "none"])),
        default=list(PEERS),
        metavar="LIST",
        help=f"or none (default: {','.join(PEERS)})",
    )
    group.add_argument(
        "--peer-backends",
        type=list_of(one_of(_BACKENDS)),
        default=_BACKENDS,
        metavar="LIST",
        help=f"what the peers run on in section step (default: {','.join(_BACKENDS)})",
    )
    group.add_argument(
        "--ranks",
        type=list_of(positive_int),
        default=[2, 4, 8],
        metavar="LIST",
        help="for section training-memory (default: 2,4,8)",
    )
    group.add_argument(
        "--rounds", type=positive_int, default=3, help="timed steps a figure (default: %(default)s)"
    )
    group.add_argument(
        "--shrink", action="store_true", help="tiny models, to check that the sections run"
    )
