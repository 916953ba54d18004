"""Small random models, and their comparison with the same model unsplit."""

import copy
import warnings

import torch
import transformers

import shoal

VOCABULARY = 131

_LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 77,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
_T5 = {"d_model": 24, "d_kv": 6, "d_ff": 45, "num_layers": 2, "decoder_start_token_id": 0}
_BERT = {"hidden_size": 40, "num_attention_heads": 5, "intermediate_size": 53}
_GPT2 = {"n_embd": 40, "n_head": 5, "n_layer": 2, "n_positions": 64}

_FAMILIES = {
    "llama": ("LlamaForCausalLM", _LLAMA),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 4, "num_key_value_heads": 1}),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA | _WINDOWS | {"max_window_layers": 1}),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 36, "tie_word_embeddings": True}),
    "smollm3": ("SmolLM3ForCausalLM", _LLAMA | _WINDOWS | {"no_rope_layer_interval": 2}),
    "gpt2": ("GPT2LMHeadModel", _GPT2 | {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neo": (
        "GPTNeoForCausalLM",
        {
            "hidden_size": 24,
            "num_heads": 3,
            "num_layers": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 4,
            "max_position_embeddings": 64,
        },
    ),
    "bert": ("BertForMaskedLM", _BERT | {"num_hidden_layers": 2}),
    "roberta": ("RobertaForMaskedLM", _BERT | {"num_hidden_layers": 1}),
    "t5": ("T5ForConditionalGeneration", _T5 | {"num_heads": 5}),
    "flan-t5": (
        "T5ForConditionalGeneration",
        _T5 | {"num_heads": 3, "feed_forward_proj": "gated-gelu"},
    ),
    # Queries, keys and values are fused by head here, and end to end in the next.
    "gpt-neox": ("GPTNeoXForCausalLM", _BERT | {"num_hidden_layers": 1}),
    "phi3": ("Phi3ForCausalLM", _LLAMA),
    "gemma2": ("Gemma2ForCausalLM", _LLAMA | {"head_dim": 8, "attn_logit_softcapping": None}),
    "gemma3n": (
        "Gemma3nForCausalLM",
        _LLAMA
        | {
            "head_dim": 8,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 0,
            "laurel_rank": 4,
            "activation_sparsity_pattern": [0.95, 0.0],
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 2, "intermediate_size": 32}),
    "bloom": ("BloomForCausalLM", {"hidden_size": 24, "n_head": 4, "n_layer": 1}),
    "gpt-j": ("GPTJForCausalLM", _GPT2 | {"rotary_dim": 4}),
}
WITH_DECODER = ["llama", "mistral", "qwen2", "qwen3", "smollm3", "gpt2"]


def make(family, seed=0, **changes):
    name, settings = _FAMILIES[family]
    kind = getattr(transformers, name)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    torch.manual_seed(seed)
    model = kind(kind.config_class(**tokens | settings | changes)).eval().requires_grad_(False)
    # Fresh biases are zeros and fresh attention is flat, which would hide mistakes.
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.15
    return model


def split(model, **options):
    """A copy of it, which must raise no notice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "shoal")
        return shoal.init_inference(copy.deepcopy(model), **options)


def notices_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, "\n".join(str(it.message) for it in caught if "shoal:" in str(it.message))


def prompt(length=9, sequences=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (sequences, length), generator=generator)


def padded_batch():
    mask = torch.arange(9) >= torch.tensor([[0], [6], [2]])
    return {"input_ids": prompt(9, 3) * mask, "attention_mask": mask.long()}


def assert_close(actual, expected, tolerance=1e-4):
    """Within that fraction of the largest value."""
    limit = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.float(), expected.float(), atol=limit, rtol=0)


def assert_same_model(actual, expected, batch=None, new_tokens=5):
    batch = batch or padded_batch()
    extra = {"decoder_input_ids": batch["input_ids"]} if expected.config.is_encoder_decoder else {}
    real = batch["attention_mask"].bool()
    with torch.no_grad():
        assert_close(actual(**batch, **extra).logits[real], expected(**batch, **extra).logits[real])
    if expected.can_generate():
        assert_same_text(actual, expected, **batch, max_new_tokens=new_tokens)


def assert_same_text(actual, expected, **options):
    assert actual.generate(**options).tolist() == expected.generate(**options).tolist()
