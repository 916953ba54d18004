"""Published models against Transformers. They are a download of 1.5 GB."""

import pytest
import torch
import transformers
from ranks import on_ranks, run_ranks
from tiny_models import assert_close, notices_of

import shoal
from shoal.demo.text import python_reference

pytestmark = pytest.mark.long(suite="models")

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
CLASSES = {
    GPT2: "AutoModelForCausalLM",
    SMOLLM: "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "google-bert/bert-base-uncased": "AutoModelForMaskedLM",
}
TEXTS = ["translate English to German: The house is wonderful.", "Once upon a time"]


def results_of(model, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    extra = {"decoder_input_ids": batch.input_ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        logits = model(**batch, **extra).logits[batch.attention_mask.bool()]
    text = model.generate(**batch, max_new_tokens=24).tolist() if model.can_generate() else None
    return logits, text


def unsplit(name):
    return getattr(transformers, CLASSES[name]).from_pretrained(name, dtype=torch.float32)


def reference(rank, size, name):
    return results_of(unsplit(name), name)


def compare(rank, size, name, expected):
    for inject in {name in (GPT2, SMOLLM), False}:
        options = {"dtype": torch.float32, "replace_with_kernel_inject": inject}
        model, notices = notices_of(lambda: shoal.init_inference(name, **options))  # noqa: B023
        assert (notices, model.uses_decoder) == ("", inject)
        logits, text = results_of(model, name)
        assert_close(logits, expected[0], 2e-5)
        assert text == expected[1]


@pytest.mark.parametrize("name", CLASSES)
def test_float32_matches_on_1_to_4_ranks(name):
    (expected,) = run_ranks(reference, 1, limit=1200, name=name)
    for size in (1, 2, 3, 4):
        run_ranks(compare, size, name=name, expected=expected)


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
@on_ranks(1, limit=1200)
def test_8_bits_raise_perplexity_by_under_2_percent(rank, size, name):
    """On eight passages of 512 tokens from Python's language reference."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(" ".join(python_reference().decode().split()), return_tensors="pt").input_ids
    passages = ids[0].unfold(0, 512, ids.shape[1] // 8)[:, None]

    def perplexity(model):
        with torch.no_grad():
            return torch.stack([model(it, labels=it).loss for it in passages]).mean().exp().item()

    exact, rises = perplexity(unsplit(name)), []
    print(f"{name}: Transformers in float32: {exact:.3f}")
    for weights in ("bfloat16", "int8", "float8"):
        found = perplexity(shoal.init_inference(name, dtype=torch.bfloat16, weights=weights))
        rises.append(found / exact - 1)
        print(f"{name}: {weights}: {found:.3f} ({rises[-1]:+.2%})", flush=True)
    assert max(rises) < 0.02
