"""Generation with an odd model, odd batches and a long context, and models of other families."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import shoal
from benchmarks.inference import speed
from benchmarks.inference.contenders import BY_PRECISION
from benchmarks.plan import Plan
from benchmarks.report import Targets
from benchmarks.training.timing import median_seconds
from benchmarks.wide.timings import Timings
from shoal.launch._spawn import spawn

_DECODER = """\
A Llama of 42M parameters: 6 layers of width 672, and 7 heads that share one key and value. One rank
with two threads, against the faster of Transformers and llama.cpp with weights of as many bits. The
time is a token's."""

_GENERAL = """\
One rank with two threads, against Transformers in the same type. The time is a forward pass's, or
for T5 that of generating 9 tokens. The models have 4 layers of width 384."""

_WORKLOADS = {
    "batch 1": (1, 5, 25),
    "batch 3": (3, 5, 13),
    "batch 29": (29, 3, 7),
    "prompt of 37": (1, 37, 1),
    "prompt of 3,001": (1, 3001, 1),
    "after 3,001": (1, 3001, 13),
}
_INPUTS = {"1 x 7 tokens": (1, 7), "5 x 43": (5, 43), "2 x 499": (2, 499)}


def run_decoder(plan: Plan, targets: Targets) -> None:
    importlib.import_module("transformers.models.llama.modeling_llama")
    model = "tiny" if plan.training.shrink else "odd"
    with spawn(partial(speed.prepare, model), 1, "shoal") as results:
        list(results)
    timings = Timings("The decoder", _DECODER)
    for precision in plan.inference.precisions:
        contenders = [it for it in BY_PRECISION[precision] if it.ranks == 1]
        rates = speed.measure(model, contenders, _WORKLOADS, plan.training.rounds)
        peers = [rates[it] for it in contenders if it.runtime != "Shoal"]
        for ours in (it for it in contenders if it.runtime == "Shoal"):
            for name, rate in rates[ours].items():
                timings.add(ours.weights, name, 1 / rate, 1 / max(peer[name] for peer in peers))
    timings.print(targets)


def run_general_path(plan: Plan, targets: Targets) -> None:
    timings = Timings("Other models", _GENERAL)
    timings.add_from_process(partial(_measure_general, 2 * plan.training.rounds))
    timings.print(targets)


def _measure_general(rounds: int) -> Iterator[tuple[str, str, dict[str, float]]]:
    import transformers as hf

    shape: dict[str, Any] = {"vocab_size": 9973, "num_hidden_layers": 4, "hidden_size": 384}
    shape["num_attention_heads"] = 6
    models: dict[str, Callable[[], Any]] = {
        "BERT": lambda: hf.BertModel(hf.BertConfig(intermediate_size=1531, **shape)),
        "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**shape)),
        "T5": lambda: hf.T5ForConditionalGeneration(
            hf.T5Config(d_ff=1531, num_decoder_layers=4, **shape)
        ),
    }
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    for family, make in models.items():
        for dtype in (torch.float32, torch.bfloat16):
            peer = make().eval().to(dtype)
            both = {"Shoal": shoal.init_inference(copy.deepcopy(peer)), "peer": peer}
            for size, batch in _INPUTS.items():
                ids = torch.randint(2, 9973, batch)
                calls = {name: _call(family, model, ids) for name, model in both.items()}
                median_seconds(calls, rounds=2)
                yield f"{family}, {str(dtype)[6:]}", size, median_seconds(calls, rounds)


def _call(family: str, model: Any, ids: torch.Tensor) -> Callable[[], object]:
    if family != "T5":
        return partial(model, ids)
    return partial(
        model.generate, ids, min_new_tokens=9, max_new_tokens=9, decoder_start_token_id=0
    )
