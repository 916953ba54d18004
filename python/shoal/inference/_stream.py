"""`shoal generate`: what its ranks do."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, TextStreamer
from transformers.utils import logging

from shoal._command import CommandError
from shoal.inference._guards import context_of
from shoal.inference._init import init_inference
from shoal.launch._spawn import spawn


class _Printer(TextStreamer):
    """Also a stopping criterion, which ends the text when nobody reads it."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []
        self.failure: BrokenPipeError | None = None

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        try:
            os.write(sys.stdout.fileno(), (text + "\n" * stream_end).encode())
        except BrokenPipeError as error:
            self.failure = error

    def __call__(self, ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.full([len(ids)], self.failure is not None)


def stream(options: argparse.Namespace) -> str:
    """Returns the report."""
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    with spawn(partial(_run_rank, options), options.ranks, "shoal") as items:
        (outcome,) = items
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _run_rank(options: argparse.Namespace) -> Iterator[str | Exception]:
    try:
        yield _generate(options)
    except (OSError, ValueError) as error:
        # The ranks have the same model and prompt, so all have come here.
        is_pipe = isinstance(error, BrokenPipeError)
        yield error if is_pipe else CommandError(str(error).removeprefix("shoal: "))


def _generate(options: argparse.Namespace) -> str:
    model = init_inference(options.model, dtype=options.dtype, weights=options.weights)
    if not model.can_generate():
        raise ValueError(f"{options.model} is a {type(model).__name__}, which cannot generate text")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = _tokenize(tokenizer, options)
    room = options.max_new_tokens
    if context := context_of(model.config):
        room = max(min(room, context - ids.shape[1]), 1)
    if options.seed is not None:
        torch.manual_seed(options.seed % 2**64)

    printer = _Printer(tokenizer) if dist.get_rank() == 0 else None
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=room,
        num_beams=1,
        do_sample=options.temperature is not None,
        temperature=options.temperature,
        streamer=printer,
        stopping_criteria=[printer] if printer else None,
    )
    if printer is None:
        return ""
    if printer.failure:
        raise printer.failure
    start, first, *later = printer.times
    report = (
        f"prompt: {ids.shape[1]} tokens in {first - start:.2f} s; output: {len(later) + 1} tokens"
    )
    return report + (f", {len(later) / (later[-1] - first):.1f} tokens/s" if later else "")


def _tokenize(tokenizer: Any, options: argparse.Namespace) -> torch.Tensor:
    options.prompt.encode()  # Bytes that are not UTF-8 get a plainer error here.
    if not options.chat:
        encoded = tokenizer(options.prompt, return_tensors="pt")
    elif tokenizer.chat_template:
        message = {"role": "user", "content": options.prompt}
        encoded = tokenizer.apply_chat_template(
            [message], add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        raise ValueError(f"{options.model} has no chat template; leave out --chat")
    ids: torch.Tensor = encoded["input_ids"]
    if not ids.numel():
        raise ValueError("the prompt has no tokens")
    return ids
