"""A causal model's forward pass, as one call of the C++ decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from shoal._native import native
from shoal.inference._blocks import has_users_hook
from shoal.inference._cache import adopt, can_adopt
from shoal.inference._layers import as_ids
from shoal.inference._ranks import Ranks

_IMPLEMENTED = {
    "attention_mask",
    "cache",
    "input_ids",
    "labels",
    "logits_to_keep",
    "position_ids",
    "return_dict",
    "use_cache",
}
_RECORDED = ("output_attentions", "output_hidden_states")
_IN_CONFIG = ("use_cache", "return_dict", *_RECORDED)


class Decoder:
    def __init__(self, model: Any, description: Any, ranks: Ranks) -> None:
        self._decoder = native.inference.Decoder(ranks.executor, description)
        self._ranks = ranks
        self._general: Callable[..., Any] = model.forward
        self._model = model
        self._rotary = getattr(model.base_model, "rotary_emb", None)
        self._hooks_made = RemovableHandle.next_id

    def forward(self, **given: Any) -> Any:
        call = {key: value for key, value in given.items() if value is not None}
        config = self._model.config
        call |= {key: getattr(config, key) for key in _IN_CONFIG if key not in call}
        if lacking := _what_is_lacking(call) or self._new_hook():
            self._ranks.notify(f"the C++ decoder does not take {lacking}; using the general path")
            return self._general(**given)

        ids = as_ids(call["input_ids"])
        positions, mask = call.get("position_ids"), call.get("attention_mask")
        if positions is not None:
            positions = as_ids(
                positions if positions.shape == ids.shape else positions.expand_as(ids)
            )
        if mask is not None:
            mask = mask.ne(0).contiguous().view(torch.uint8)
        cache = call["cache"] if "cache" in call else DynamicCache()
        own_cache = adopt(cache, self._decoder)
        keep, length = call.get("logits_to_keep", 0), ids.shape[1]
        kept = keep if isinstance(keep, int) and 0 < keep < length else length

        rotation = self._rotation(positions, own_cache.length + length)
        logits = self._decoder.run(own_cache, ids, positions, mask, *rotation, kept)
        if not (isinstance(keep, int) and keep >= 0):
            logits = slice_logits_to_keep(logits, keep)
        loss = None
        if "labels" in call:
            loss = self._model.loss_function(logits, call["labels"], vocab_size=logits.shape[-1])
        output = CausalLMOutputWithPast(loss, logits, cache if call["use_cache"] else None)
        return output if call["return_dict"] else output.to_tuple()

    def _new_hook(self) -> str | None:
        """torch numbers all hooks, so the modules are searched only when there is another."""
        if (made := RemovableHandle.next_id) != self._hooks_made:
            for name, module in self._model.named_modules():
                if name and has_users_hook(module):
                    return f"the hook on {name}"
            self._hooks_made = made
        return None

    def _rotation(
        self, positions: torch.Tensor | None, total: int
    ) -> tuple[torch.Tensor | None, float]:
        rotary = self._rotary
        if rotary is None:
            return None, 1
        if rotary.rope_type in ("dynamic", "longrope"):
            # These change their frequencies with the greatest position, when they are called.
            last = total - 1 if positions is None else int(positions.max())
            rotary(torch.empty(0), torch.tensor([[last]]))
        return rotary.inv_freq.float(), rotary.attention_scaling


def _what_is_lacking(call: dict[str, Any]) -> str | None:
    for key, value in call.items():
        if key not in _IMPLEMENTED and (key not in _RECORDED or value):
            return key
    for key in ("input_ids", "attention_mask", "position_ids"):
        if (key in call or key == "input_ids") and getattr(call.get(key), "ndim", 0) != 2:
            return f"{key} unless it has two dimensions"
    if "cache" in call:
        return None if can_adopt(call["cache"]) else "a cache other than its own or a new one"
    # With no mask and no cache, Transformers starts a new text wherever the positions jump.
    may_be_packed = (
        "position_ids" in call and "attention_mask" not in call and not call["use_cache"]
    )
    return "packed sequences" if may_be_packed and call["position_ids"].diff().ne(1).any() else None
