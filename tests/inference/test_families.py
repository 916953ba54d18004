"""Split models against the same models whole."""

import copy

import pytest
import torch
from ranks import on_ranks, run_ranks
from tiny_models import (
    WITH_DECODER,
    assert_close,
    assert_same_model,
    make,
    notices_of,
    padded_batch,
    prompt,
    split,
)
from torch import nn

import shoal


def weight_bytes(model):
    return sum(layer.part.matrix.bytes for layer in model.modules() if hasattr(layer, "part"))


@on_ranks(1, 2, 3, 4)
def test_every_family_matches(rank, size):
    for family in [*WITH_DECODER, "gpt-neo", "bert", "t5", "flan-t5", "gpt-neox", "phi3", "gemma2"]:
        whole = make(family)
        for inject in {family in WITH_DECODER, False}:
            model = split(whole, replace_with_kernel_inject=inject)
            assert model.uses_decoder == inject, family
            joins = {layer.cut.join for layer in model.modules() if hasattr(layer, "cut")}
            assert size == 1 or {"sum", "gather"} <= joins, family
            _, notices = notices_of(lambda: assert_same_model(model, whole))  # noqa: B023
            assert not notices


@on_ranks(3)
def test_uneven_heads_with_biases(rank, size):
    for heads, groups in [(16, 16), (16, 4), (15, 5), (2, 1)]:
        shape = {"num_attention_heads": heads, "num_key_value_heads": groups, "head_dim": 4}
        biases = {"attention_bias": True, "mlp_bias": True}
        whole = make("llama", hidden_size=2 * heads, intermediate_size=211, **shape, **biases)
        for inject in (True, False):
            assert_same_model(split(whole, replace_with_kernel_inject=inject), whole)


def across_nodes(rank, size):
    for family in ("qwen3", "t5"):
        whole = make(family)
        assert_same_model(split(whole), whole)
    assert shoal.node_of(1) == 1


def test_across_nodes():
    run_ranks(across_nodes, 3, nodes=[0, 1, 0])


@on_ranks(2)
def test_injection_policies(rank, size):
    for family, path, rows in [
        ("roberta", "roberta.encoder.layer.0", ("output.dense",)),
        ("gpt-j", "transformer.h.0", (".out_proj", "mlp.fc_out")),
        ("t5", "encoder.block.0", ("SelfAttention.o", "EncDecAttention.o", "DenseReluDense.wo")),
    ]:
        whole = make(family)
        model = split(whole, injection_policy={type(whole.get_submodule(path)): rows})
        assert not any(type(it) is nn.Linear for it in model.get_submodule(path).modules())
        assert_same_model(model, whole)

    layer = type(whole.encoder.block[0].layer[0])
    for policy, complaint in [
        ({nn.GRU: ("o",)}, "names GRU, which the model lacks"),
        ({layer: ("out",)}, "has none of"),
        ({layer: object}, "must be the names"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            split(whole, injection_policy=policy)


class FlatLayer(nn.Module):
    """Attention and a gated MLP, with no modules of their own."""

    def __init__(self, normed=False):
        super().__init__()
        self.n_heads = 3
        self.wq, self.wk, self.wv = (nn.Linear(10, 12) for _ in range(3))
        self.wo = nn.Linear(12, 10)
        self.gate, self.up, self.down = nn.Linear(10, 18), nn.Linear(10, 18), nn.Linear(18, 10)
        self.norm = nn.LayerNorm(18) if normed else nn.Identity()

    def forward(self, x):
        heads = (w(x).unflatten(-1, (self.n_heads, -1)) for w in (self.wq, self.wk, self.wv))
        mixed = nn.functional.scaled_dot_product_attention(*(it.transpose(0, 1) for it in heads))
        x = self.wo(mixed.transpose(0, 1).flatten(1))
        return self.down(self.norm(self.gate(x).relu() * self.up(x)))


@on_ranks(2)
def test_a_policy_for_a_plain_module(rank, size):
    torch.manual_seed(0)
    x, policy = torch.randn(5, 10), {FlatLayer: ("wo", "down")}
    whole = nn.Sequential(FlatLayer(), FlatLayer())
    model = split(whole, injection_policy=policy)
    assert model[1].n_heads == 2 - rank
    assert model[1].down.cut.join == "sum"
    assert_close(model(x), whole(x))

    whole = FlatLayer(normed=True)
    model, notices = notices_of(
        lambda: shoal.init_inference(copy.deepcopy(whole), injection_policy=policy)
    )
    assert rank or "it also has norm.weight" in notices
    assert_close(model(x), whole(x))


@on_ranks(2)
def test_unknown_layouts_stay_whole_with_a_notice(rank, size):
    bloom, hooked = make("bloom"), make("llama")
    policy = {type(bloom.transformer.h[0]): ("self_attention.dense", "mlp.dense_4h_to_h")}
    hooked.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, output: 2 * output)
    for whole, options, notice in [
        (bloom, {}, "BloomForCausalLM has no tp_plan or injection_policy"),
        (bloom, {"injection_policy": policy}, "h.*.self_attention stays whole"),
        (make("mixtral"), {}, "mlp.experts stays whole"),
        (make("gemma3n"), {}, "its activation sparsity"),
        (hooked, {}, "not plain nn.Linear"),
    ]:
        model, notices = notices_of(
            lambda: shoal.init_inference(copy.deepcopy(whole), **options)  # noqa: B023
        )
        assert (notice in notices) == (rank == 0), notices
        assert_same_model(model, whole)


@on_ranks(1, 2)
def test_narrow_weights(rank, size):
    tolerances = {"float16": 0.005, "bfloat16": 0.05, "int8": 0.05, "float8": 0.2}
    for family, inject in [("llama", True), ("llama", False), ("gpt2", True), ("bert", False)]:
        whole = make(family)
        expected = whole(prompt()).logits
        full = weight_bytes(split(whole))
        for weights, tolerance in tolerances.items():
            model = split(whole, weights=weights, replace_with_kernel_inject=inject)
            assert_close(model(prompt()).logits, expected, tolerance)
            layers = {it.weights for it in model.modules() if hasattr(it, "weights")}
            assert weights in layers
            assert weight_bytes(model) < full
        for dtype in (torch.bfloat16, torch.float16):
            model = split(whole, dtype=dtype, replace_with_kernel_inject=inject)
            assert model.dtype == dtype
            assert model(**padded_batch()).logits.isfinite().all()
            assert_close(model(prompt()).logits, expected, 0.1)
