"""Whole commands, from the start of the process to its end."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.inference import models
from benchmarks.plan import Plan
from benchmarks.report import Targets
from benchmarks.wide.timings import Timings

_METHOD = """\
`shoal run` starts ranks that form a group and sum a tensor, and its peer is torchrun with Gloo.
`shoal generate` continues a prompt with the odd Llama, and its peer is a script on Transformers."""

_SUM = """
import sys, torch, torch.distributed as dist
dist.init_process_group(sys.argv[1])
dist.all_reduce(torch.ones(1000))
dist.destroy_process_group()
"""

_GENERATE = """
import sys, transformers as hf
tokenizer = hf.AutoTokenizer.from_pretrained(sys.argv[1])
model = hf.AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = tokenizer(sys.argv[2], return_tensors="pt")
model.generate(**prompt, max_new_tokens=int(sys.argv[3]), streamer=hf.TextStreamer(tokenizer))
"""

_BIN = Path(sys.executable).parent
_Command = list[str | Path]


def run(plan: Plan, targets: Targets) -> None:
    timings = Timings("The command line", _METHOD)

    def compare(case: str, ours: _Command, peer: _Command) -> None:
        runs = [(_time(ours), _time(peer)) for _ in range(plan.training.rounds)]
        timings.add(case, "whole command", *map(statistics.median, zip(*runs, strict=True)))

    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "sum.py")
        script.write_text(_SUM)
        for ranks in map(str, plan.wide_ranks):
            torchrun: _Command = [_BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1"]
            compare(
                f"shoal run, {ranks} ranks",
                [_BIN / "shoal", "run", "-n", ranks, script, "shoal"],
                [*torchrun, f"--nproc-per-node={ranks}", script, "gloo"],
            )
    model = _model_with_tokenizer("tiny" if plan.training.shrink else "odd")
    for tokens in ("5", "700"):
        compare(
            f"shoal generate, {tokens} tokens",
            [_BIN / "shoal", "generate", model, "w1 w2 w3", "-t", tokens],
            [sys.executable, "-c", _GENERATE, model, "w1 w2 w3", tokens],
        )
    timings.print(targets)


def _time(command: _Command) -> float:
    start = time.perf_counter()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, check=True, capture_output=True, env=environment)
    return time.perf_counter() - start


def _model_with_tokenizer(model: str) -> Path:
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    # In a process of its own, since later sections fork this one.
    code = f"from benchmarks.inference import models; models.write({model!r})"
    subprocess.run([sys.executable, "-c", code], check=True)
    words = {f"w{index}": index for index in range(models.config_of(model)["vocab_size"])}
    tokenizer = Tokenizer(WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer)  # type: ignore[no-untyped-call]
    wrapped.save_pretrained(models.folder_of(model))
    return models.folder_of(model)
