"""Who generates, with which weights, on how many ranks."""

import time
from dataclasses import dataclass
from typing import Any, Protocol

import torch

import shoal
from benchmarks.deepspeed_peer import start_deepspeed
from benchmarks.inference.llama_cpp_peer import LlamaCpp
from benchmarks.inference.models import folder_of

LAYOUTS = {1: "1 rank, 2 threads", 2: "2 ranks"}


class Generator(Protocol):
    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        """Of each sequence's last token."""

    def generate(self, ids: torch.Tensor, tokens: int) -> list[float]:
        """The time of the start, and then that of each token."""


@dataclass(frozen=True)
class Contender:
    runtime: str
    weights: str
    ranks: int

    @property
    def bytes_a_weight(self) -> float:
        """8-bit weights have a 16-bit scale for every 32."""
        return 4 if self.weights == "float32" else 2 if "16" in self.weights else 34 / 32

    def start(self, model: str) -> Generator:
        if self.runtime == "llama.cpp":
            return LlamaCpp(model, self.weights)
        dtype = torch.float32 if self.weights == "float32" else torch.bfloat16
        if self.runtime == "Shoal":
            return _Generate(
                shoal.init_inference(folder_of(model), dtype=dtype, weights=self.weights)
            )
        from transformers import LlamaForCausalLM

        module = LlamaForCausalLM.from_pretrained(folder_of(model), dtype=dtype)
        if self.runtime == "DeepSpeed":
            options = {"dtype": dtype, "tensor_parallel": {"tp_size": self.ranks}}
            module = start_deepspeed().init_inference(module, **options)
        return _Generate(module)


def _ours(*weights: str) -> list[Contender]:
    return [Contender("Shoal", one, ranks) for one in weights for ranks in LAYOUTS]


def _in_torch(dtype: str) -> list[Contender]:
    return [Contender("Transformers", dtype, 1), Contender("DeepSpeed", dtype, 2)]


BY_PRECISION = {
    "32": [*_ours("float32"), *_in_torch("float32")],
    "16": [*_ours("bfloat16", "float16"), *_in_torch("bfloat16"), Contender("llama.cpp", "F16", 1)],
    "8": [*_ours("int8", "float8"), Contender("llama.cpp", "Q8_0", 1)],
}


class _Generate:
    """Through the model's own `generate`, as its streamer."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._times: list[float] = []

    def logits(self, ids: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            logits: torch.Tensor = self._model(ids).logits[:, -1].float()
        return logits

    def generate(self, ids: torch.Tensor, tokens: int) -> list[float]:
        self._times = []
        mask = torch.ones_like(ids)
        self._model.generate(ids, attention_mask=mask, max_new_tokens=tokens, streamer=self)
        return self._times

    def put(self, _tokens: torch.Tensor) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass
