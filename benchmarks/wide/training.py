"""Steps on odd models and rank counts, and the optimizers alone on odd parameters."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import shoal.optim
from benchmarks.plan import Plan
from benchmarks.report import Targets
from benchmarks.training import step
from benchmarks.training.models import gpt2, small_tensors
from benchmarks.training.options import PEERS
from benchmarks.training.timing import median_seconds
from benchmarks.wide.timings import Timings

_STEPS = """\
Against {} on Gloo, all keeping freed memory. The odd
GPT-2 has 3 layers of width 330 and a vocabulary of 9,973, and takes 37 tokens a rank."""

_UPDATES = """\
One process and one thread, against torch's fused optimizers. The time includes taking a new
gradient from autograd, which is when Shoal copies and measures it. With bfloat16 weights, the peer
updates float32 masters and copies the gradients and weights between the types."""

_PARAMETERS = {
    "3 small": [7, 1021, 33],
    "5,000 tiny": [17, 96, 5, 300] * 1250,
    "7 large, odd": [3_000_017] * 7,
}
_CLIP = 1.0


def run_steps(plan: Plan, targets: Targets) -> None:
    options = plan.training
    recipes = {
        "an odd GPT-2": gpt2(1, 37, False, n_layer=3, n_embd=330, n_head=5, vocab_size=9973),
        "100 tiny parameters": small_tensors(True),
        "3,000 tiny parameters": small_tensors(options.shrink, blocks=30),
    }
    timings = Timings(
        "A training step", _STEPS.format(" or ".join(map(PEERS.__getitem__, options.peers)))
    )
    ours, *peers = entries = [step.Entry(name, kept=True) for name in ["shoal", *options.peers]]
    for ranks in plan.wide_ranks:
        for name, recipe in recipes.items():
            times = step.measure(recipe, entries, "gloo", options.rounds, ranks=ranks)
            timings.add(name, f"{ranks} ranks", times[ours], min(map(times.__getitem__, peers)))
    timings.print(targets)


def run_updates(plan: Plan, targets: Targets) -> None:
    timings = Timings("The optimizers alone", _UPDATES)
    timings.add_from_process(partial(_measure_updates, 3 * plan.training.rounds))
    timings.print(targets)


def _measure_updates(rounds: int) -> Iterator[tuple[str, str, dict[str, float]]]:
    torch.set_num_threads(1)
    kinds: dict[str, tuple[str, torch.dtype, float | None, dict[str, Any]]] = {
        "AdamW": ("AdamW", torch.float32, None, {}),
        "AdamW with clipping": ("AdamW", torch.float32, _CLIP, {}),
        "AdamW with clipping, bfloat16": ("AdamW", torch.bfloat16, _CLIP, {}),
        "Adam with AMSGrad, float64": ("Adam", torch.float64, None, {"amsgrad": True}),
        "SGD with momentum": ("SGD", torch.float32, None, {"momentum": 0.9}),
    }
    for kind, (rule, dtype, clip, options) in kinds.items():
        for size, counts in _PARAMETERS.items():
            ours, theirs = (_parameters(counts, dtype) for _ in range(2))
            gradients = [weight.detach().flip(0) for weight in theirs]
            optimizer = getattr(shoal.optim, rule)(ours, 1e-3, max_grad_norm=clip, **options)
            peer_step = _step_in_torch(theirs, partial(getattr(torch.optim, rule), **options), clip)
            calls = {
                "Shoal": partial(_update, ours, gradients, optimizer.step),
                "torch": partial(_update, theirs, gradients, peer_step),
            }
            median_seconds(calls, rounds=2)
            times = median_seconds(calls, rounds)
            for one, other in zip(ours[:9], theirs, strict=False):
                torch.testing.assert_close(one, other, atol=2e-3, rtol=2e-2)
            yield kind, size, times


def _parameters(counts: list[int], dtype: torch.dtype) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return [torch.randn(count).to(dtype).requires_grad_() for count in counts]


def _update(
    weights: list[torch.Tensor], gradients: list[torch.Tensor], take_step: Callable[[], object]
) -> None:
    torch.autograd.backward(weights, gradients)
    take_step()
    for weight in weights:
        weight.grad = None


def _step_in_torch(
    weights: list[torch.Tensor], make: Callable[..., torch.optim.Optimizer], clip: float | None
) -> Callable[[], None]:
    is_narrow = weights[0].element_size() == 2
    masters = _parameters([len(it) for it in weights], torch.float32) if is_narrow else weights
    optimizer = make(masters, lr=1e-3, fused=True)
    wide = [torch.zeros_like(master) for master in masters] if is_narrow else []
    for master, gradient in zip(masters, wide, strict=False):
        master.grad = gradient

    @torch.no_grad()
    def call() -> None:
        if is_narrow:
            torch._foreach_copy_(wide, [it.grad for it in weights if it.grad is not None])
        if clip:
            torch.nn.utils.clip_grad_norm_(masters, clip)
        optimizer.step()
        if is_narrow:
            torch._foreach_copy_(weights, masters)

    return call
