"""The demo's options and display."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
)

import shoal.launch
from shoal._command import CommandError, positive_int, run_command
from shoal.demo.text import MAX_CHARACTERS, MIN_CHARACTERS, python_reference, read_text

_RANKS = 2
_LOSS_LINES = 8
_PROMPT_CHARACTERS = 12
_SAMPLE_BYTES = 400


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m shoal.demo",
        description="Trains a small GPT on two ranks, or on a launcher's, with shoal.optim.AdamW.",
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help=f"UTF-8 text of {MIN_CHARACTERS} to {MAX_CHARACTERS:,} characters "
        "(default: Python's language reference)",
    )
    parser.add_argument("--steps", type=positive_int, default=720, help="(default: %(default)s)")
    parser.add_argument(
        "--checkpoint",
        type=Path,
        metavar="FOLDER",
        help="save there while training, and resume from what is there",
    )
    return parser.parse_args()


def _run(path: Path | None, steps: int, checkpoint: Path | None) -> None:
    text = read_text(path) if path else python_reference()
    job = shoal.launch.find()
    is_launched = job.launcher != "none"
    ranks = job.size if is_launched else _RANKS
    console = Console(
        markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=job.rank > 0
    )
    console.print(
        f"Training a GPT on {ranks} rank{'s' * (ranks > 1)} with shoal.optim.AdamW.\n"
        f"Text: {path or 'the Python language reference'}, {len(text):,} bytes\n"
    )

    import torch

    from shoal.checkpoint import CheckpointError
    from shoal.demo.model import Gpt
    from shoal.demo.train import Resumed, Step, train
    from shoal.launch._spawn import spawn

    prompt = text[: 4 * _PROMPT_CHARACTERS].decode(errors="ignore")[:_PROMPT_CHARACTERS].encode()

    def work() -> Iterator[Resumed | Step | bytes | CommandError]:
        shoal.init()
        torch.manual_seed(0)
        model = Gpt()
        try:
            yield from train(model, text, steps, checkpoint)
        except CheckpointError as error:
            yield CommandError(str(error).removeprefix("shoal: "))
        else:
            yield model.generate(prompt, _SAMPLE_BYTES)

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    progress = Progress(*columns, TimeElapsedColumn(), console=console, refresh_per_second=4)
    run = contextlib.nullcontext(work()) if is_launched else spawn(work, ranks, "shoal")
    with run as reports, progress:
        task = progress.add_task("starting", total=steps)
        losses = []
        for report in reports:
            match report:
                case CommandError():
                    raise report
                case Resumed(step):
                    console.print(f"Resuming after step {step}, from {checkpoint}")
                    progress.update(task, completed=step, description="resumed")
                case Step(step, loss):
                    losses.append(loss)
                    progress.update(task, completed=step, description=f"loss {loss:.3f}")
                    if step in (1, steps) or step % max(1, steps // _LOSS_LINES) == 0:
                        console.print(f"step {step:>5}  loss {fmean(losses):.3f}")
                        losses.clear()
                case bytes():
                    sample = report.decode(errors="replace")

    console.print("\nThe model continues the text's first words:\n", style="bold")
    console.print("".join(c for c in sample if c.isprintable() or c in "\n\t"))


if __name__ == "__main__":
    options = _parse_options()
    sys.exit(run_command(lambda: _run(options.text, options.steps, options.checkpoint)))
