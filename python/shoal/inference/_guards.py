"""Checks a model's inputs, and keeps the ranks' generation in step."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import GenerationConfig, PreTrainedModel, StoppingCriteriaList

from shoal._compat.pretrained import wrap_stopping_criteria
from shoal.inference._layers import check_ids
from shoal.inference._plan import input_embedding
from shoal.inference._ranks import Ranks

_SAME_INPUTS = "The ranks share one model, so each must be given the same inputs and options."
_CACHE_NAMES = {"past_key_values": "cache"}


class Guard:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self._thread = threading.local()
        self._config = (
            getattr(model, "config", None) if isinstance(model, PreTrainedModel) else None
        )
        self._context = context_of(self._config) if self._config else 0
        if (embedding := input_embedding(model)) is not None:
            embedding.register_forward_pre_hook(_check_ids)

    def watch_forward(self, module: nn.Module, replacement: Callable[..., Any] | None) -> None:
        """Only the outermost of the watched calls is checked."""
        original = module.forward
        parameters = inspect.signature(original).parameters.values()
        names = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_inside", False):
                return original(*args, **kwargs)
            call = dict(zip(names, args, strict=False))
            call.update((_CACHE_NAMES.get(key, key), value) for key, value in kwargs.items())
            self._check(call, args[len(names) :])
            self._thread.is_inside = True
            try:
                with torch.no_grad():
                    return replacement(**call) if replacement else original(*args, **kwargs)
            finally:
                self._thread.is_inside = False

        module.forward = forward

    def watch_generate(self, model: Any) -> None:
        ranks = self._ranks
        original = functools.partial(type(model).generate, model)

        @functools.wraps(type(model).generate.__get__(model))
        def generate(*args: Any, **kwargs: Any) -> Any:
            values = [model.generation_config, *args, *kwargs.values()]
            configs = [it.to_dict() for it in values if isinstance(it, GenerationConfig)]
            ranks.require_same([args, kwargs, configs], "arguments of generate", _SAME_INPUTS)
            # All ranks have the same logits, so with rank 0's random numbers they draw its tokens.
            with _random_numbers_of_rank_0(ranks, model.device):
                return original(*args, **kwargs)

        model.generate = generate
        wrap_stopping_criteria(model, lambda criteria: _StopTogether(criteria, ranks))

    def _check(self, call: dict[str, Any], others: tuple[Any, ...]) -> None:
        cache = call.get("cache")
        past = int(cache.get_seq_length()) if cache is not None and self._config else 0
        # An encoder's outputs may be rounded differently on different CPUs.
        inputs = {key: value for key, value in call.items() if key != "encoder_outputs"}
        self._ranks.require_same([inputs, others, past], "model's inputs", _SAME_INPUTS)
        if self._config is None:
            return
        if self._ranks.size > 1 and call.get("output_attentions", self._config.output_attentions):
            raise ValueError("shoal: output_attentions needs one rank, since each has some heads")
        if self._context:
            has_encoder = "decoder_input_ids" in call
            self._check_length(call, "", 0 if has_encoder else past)
            if has_encoder:
                self._check_length(call, "decoder_", past)

    def _check_length(self, call: dict[str, Any], prefix: str, past: int) -> None:
        ids, embeddings = call.get(f"{prefix}input_ids"), call.get(f"{prefix}inputs_embeds")
        if isinstance(ids, torch.Tensor) and ids.ndim:
            length = past + ids.shape[-1]
        elif embeddings is not None:
            length = past + embeddings.shape[-2]
        else:
            return
        # Padding takes no positions.
        if length > self._context and (positions := call.get(f"{prefix}position_ids")) is not None:
            length = int(positions.max()) + 1
        if length > self._context:
            raise ValueError(
                f"shoal: the text has {length} tokens, but this model's context is "
                f"{self._context}. Shorten the prompt, or ask for fewer new tokens."
            )


@contextlib.contextmanager
def _random_numbers_of_rank_0(ranks: Ranks, device: torch.device) -> Iterator[None]:
    source: Any = torch if device.type == "cpu" else torch.get_device_module(device)
    where = [] if device.type == "cpu" else [device]
    own = source.get_rng_state(*where)
    state = own.clone()
    dist.broadcast(state, group=ranks.group, group_src=0)
    source.set_rng_state(state, *where)
    try:
        yield
    finally:
        if ranks.rank > 0:
            source.set_rng_state(own, *where)


class _StopTogether(StoppingCriteriaList):
    """A sequence ends when any rank says so, as a limit on time may on one rank alone."""

    def __init__(self, criteria: StoppingCriteriaList, ranks: Ranks) -> None:
        super().__init__(criteria)
        self._group = ranks.group

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_done = super().__call__(*args, **kwargs)
        dist.all_reduce(is_done, dist.ReduceOp.MAX, self._group)
        return is_done


def context_of(config: Any) -> int:
    """The most tokens that the model takes, or 0 if it has no limit."""
    config = config.get_text_config() if not config.is_encoder_decoder else config
    limit = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return limit
    # These rotary embeddings stretch the context that the model was trained with.
    trained = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(trained * (rope.get("factor") or 0)))


def _check_ids(embedding: Any, args: tuple[Any, ...]) -> None:
    """For an embedding that is not split. Those that are check their own."""
    for ids in args[:1]:
        check_ids(ids, embedding.num_embeddings)
