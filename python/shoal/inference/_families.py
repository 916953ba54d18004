"""Describes the Llama family and GPT-2 to the C++ decoder."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shoal._compat.pretrained import attention_of
from shoal._native import native
from shoal.inference._blocks import has_hooks
from shoal.inference._layers import SplitLayer
from shoal.inference._plan import Plan
from shoal.inference._split import name_of

_LLAMAS = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "ReLU": "relu",
    "NewGELUActivation": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
}
_ATTENTIONS = (None, "eager", "sdpa", "flex_attention")
_HARMLESS = (SplitLayer, nn.ModuleList, nn.Dropout)


class UnsupportedError(Exception):
    """Its text is what the decoder does not implement."""


def describer_of(model: nn.Module) -> Callable[[Any, Plan], Any] | None:
    """Gives the function that describes the model once it is split, if its family has one."""
    kind = type(model)
    if not kind.__module__.startswith("transformers.models."):
        return None
    if kind.__name__ == "GPT2LMHeadModel":
        return _describe_gpt2
    return _describe_llama if kind.__name__.removesuffix("ForCausalLM") in _LLAMAS else None


def _check(model: Any, *others: type) -> None:
    """The decoder does not call the modules, so they must be the ones that it stands for."""
    if not getattr(model.config, "is_causal", True):
        raise UnsupportedError("is_causal=False")
    if (attention := attention_of(model.config)) not in _ATTENTIONS:
        raise UnsupportedError(f"attn_implementation={attention!r}")
    if "forward" in vars(model):
        raise UnsupportedError("a replaced forward")
    for name, module in model.named_modules():
        kind = type(module)
        if not getattr(module, "is_causal", True):
            raise UnsupportedError(f"is_causal=False ({name})")
        if name and has_hooks(module):
            raise UnsupportedError(f"the hook on {name}")
        is_known = kind.__module__ == type(model).__module__ or kind.__name__ in _ACTIVATIONS
        if not (is_known or kind in others or isinstance(module, _HARMLESS)):
            raise UnsupportedError(f"{kind.__name__} ({name})")


def _floats(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.detach().float().contiguous()


def _norm(module: Any) -> Any:
    if module is None:
        return native.inference.Norm(None, None, 0)
    if isinstance(module, nn.LayerNorm):
        return native.inference.Norm(_floats(module.weight), _floats(module.bias), module.eps)
    return native.inference.Norm(_floats(module.weight), None, module.variance_epsilon)


def _part(layer: nn.Module) -> Any:
    if not isinstance(layer, SplitLayer):
        raise UnsupportedError(f"a {type(layer).__name__} that is not split")
    return layer.part


def _activation(module: nn.Module) -> Any:
    return getattr(native.inference.Activation, _ACTIVATIONS[type(module).__name__])


def _model(model: Any, plan: Plan, attention: Any, **parts: Any) -> Any:
    return native.inference.Model(
        embedding=_part(model.get_input_embeddings()),
        head=_part(model.lm_head),
        head_size=attention.head_dim,
        group_sizes=plan.group_sizes[attention],
        cache_type=getattr(native.inference.WeightType, name_of(model.dtype)),
        **parts,
    )


def _describe_llama(model: Any, plan: Plan) -> Any:
    _check(model)
    body, config = model.model, model.config
    blocks = body.layers[: config.num_hidden_layers]
    if 2 * len(body.rotary_emb.inv_freq) != blocks[0].self_attn.head_dim:
        raise UnsupportedError("a partial rotary embedding")

    def window(index: int) -> int:
        if config.model_type == "llama":
            return 0
        slides = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
        return (slides and config.sliding_window) or 0

    def describe(index: int, block: Any) -> Any:
        attention, mlp = block.self_attn, block.mlp
        return native.inference.Layer(
            attention_norm=_norm(block.input_layernorm),
            projections=list(map(_part, [attention.q_proj, attention.k_proj, attention.v_proj])),
            query_norm=_norm(getattr(attention, "q_norm", None)),
            key_norm=_norm(getattr(attention, "k_norm", None)),
            rotates=bool(getattr(attention, "use_rope", True)),
            scale=attention.scaling,
            window=window(index),
            attention_output=_part(attention.o_proj),
            mlp_norm=_norm(block.post_attention_layernorm),
            expansions=[_part(mlp.gate_proj), _part(mlp.up_proj)],
            activation=_activation(mlp.act_fn),
            mlp_output=_part(mlp.down_proj),
        )

    layers = [describe(index, block) for index, block in enumerate(blocks)]
    attention = blocks[0].self_attn
    return _model(
        model, plan, attention, layers=layers, positions=None, final_norm=_norm(body.norm)
    )


def _describe_gpt2(model: Any, plan: Plan) -> Any:
    if model.config.add_cross_attention:
        raise UnsupportedError("add_cross_attention")
    _check(model, nn.LayerNorm, nn.Embedding)
    body = model.transformer

    def describe(block: Any) -> Any:
        return native.inference.Layer(
            attention_norm=_norm(block.ln_1),
            projections=[_part(block.attn.c_attn)],
            query_norm=_norm(None),
            key_norm=_norm(None),
            rotates=False,
            scale=block.attn.scaling,
            window=0,
            attention_output=_part(block.attn.c_proj),
            mlp_norm=_norm(block.ln_2),
            expansions=[_part(block.mlp.c_fc)],
            activation=_activation(block.mlp.act),
            mlp_output=_part(block.mlp.c_proj),
        )

    return _model(
        model,
        plan,
        body.h[0].attn,
        layers=[describe(block) for block in body.h],
        positions=_floats(body.wpe.weight),
        final_norm=_norm(body.ln_f),
    )
