"""The `shoal` command. Torch takes seconds to import, so it waits until the options are checked."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from importlib.metadata import version

from shoal._command import run_command
from shoal.bench import command as bench
from shoal.doctor import command as doctor
from shoal.inference import command as generate
from shoal.launch.job import command as job
from shoal.launch.run import command as run


def main(argv: Sequence[str] | None = None) -> int:
    # Importing torch and Transformers makes a million objects that stay. Python would search them
    # for garbage again and again, and once more at exit, for a quarter of a short command's time.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    parser = argparse.ArgumentParser(
        prog="shoal", description="Fast, checked collectives for PyTorch on many processes."
    )
    parser.add_argument("--version", action="version", version=f"shoal {version('shoal')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    bench_parser = commands.add_parser(
        "bench", help="measure the collectives on this machine", description=bench.DESCRIPTION
    )
    bench.add_options(bench_parser)
    bench_parser.set_defaults(run=bench.run)

    doctor_parser = commands.add_parser(
        "doctor", help="find what slows this machine or job down", description=doctor.DESCRIPTION
    )
    doctor.add_options(doctor_parser)
    doctor_parser.set_defaults(run=doctor.run)

    for name, module, summary in (
        ("run", run, "start a program's ranks"),
        ("job", job, "print a Kubeflow manifest"),
        ("generate", generate, "stream text from a language model"),
    ):
        command_parser = commands.add_parser(
            name, help=summary, description=module.DESCRIPTION, allow_abbrev=False
        )
        module.add_options(command_parser)
        command_parser.set_defaults(run=module.run)

    options = parser.parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    return run_command(lambda: options.run(options))
