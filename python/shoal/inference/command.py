"""`shoal generate`: its options."""

import argparse
import sys

from shoal._command import CommandError, positive_float, positive_int
from shoal.inference.formats import DTYPES, WEIGHTS

DESCRIPTION = """Splits a Transformers language model over ranks on this machine, which share its
cores. Streams the continuation of the prompt, and then reports the speed on standard error."""

_MAX_RANKS = 1024


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add("prompt", metavar="PROMPT")
    add("-n", "--ranks", type=positive_int, default=1, metavar="N", help="processes (default: 1)")
    add(
        "-t",
        "--max-new-tokens",
        type=positive_int,
        default=128,
        metavar="N",
        help="or as many as fit in the context (default: 128)",
    )
    add("-d", "--dtype", choices=DTYPES, help="(default: the model's)")
    add("-w", "--weights", choices=WEIGHTS, help="(default: the dtype)")
    add("--temperature", type=positive_float, help="sample (default: the likeliest token)")
    add("--seed", type=int, help="for sampling (default: random)")
    add("--chat", action="store_true", help="send the prompt as a message, by the model's template")


def run(options: argparse.Namespace) -> None:
    if options.ranks > _MAX_RANKS:
        raise CommandError(f"{options.ranks} ranks are too many: the limit is {_MAX_RANKS}")
    try:
        from shoal.inference._stream import stream
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        raise CommandError(
            "this command needs Transformers: pip install 'shoal[inference]'"
        ) from None
    print(stream(options), file=sys.stderr)
