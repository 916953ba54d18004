"""Ranks that disagree, bad inputs and dead ranks."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import die, on_ranks
from tiny_models import VOCABULARY, assert_same_model, make, prompt, split

import shoal


@on_ranks(3)
def test_all_ranks_sample_rank_0s_tokens_and_stop_together(rank, size):
    for family in ("llama", "t5"):
        whole = make(family)
        model = split(whole)
        options = {"do_sample": True, "max_new_tokens": 40, "eos_token_id": list(range(2, 40))}
        torch.manual_seed(0)
        expected = [whole.generate(prompt(4, 2), **options).tolist() for _ in range(2)]
        assert expected[0] != expected[1]
        assert len(expected[0][0]) < 40

        torch.manual_seed(rank)
        before = torch.get_rng_state()
        assert [model.generate(prompt(4, 2), **options).tolist() for _ in range(2)] == expected
        assert rank == 0 or torch.equal(torch.get_rng_state(), before)

        def is_enough(ids, _scores, **_):
            return torch.tensor([rank == 1 and ids.shape[1] >= 6])

        text = model.generate(prompt(4), max_new_tokens=20, stopping_criteria=[is_enough])
        assert text.shape[1] == 6


@on_ranks(2)
def test_different_inputs_raise_on_every_rank(rank, size):
    for family in ("llama", "gpt-neo"):
        whole = make(family)
        model = split(whole)
        mask = (torch.arange(9)[None] >= rank).long()
        for call in [
            lambda it: it(prompt(seed=rank)),
            lambda it: it(prompt(5 + rank)),
            lambda it: it(prompt(), attention_mask=mask),  # noqa: B023
            lambda it: it(prompt() + 1000 * rank),
            lambda it: it.base_model(prompt(seed=rank)),
            lambda it: it.generate(prompt(seed=rank), max_new_tokens=2),
            lambda it: it.module.generate(prompt(), max_new_tokens=2 + rank),
        ]:
            with pytest.raises(ValueError, match="differ between rank 0 and rank 1"):
                call(model)
        assert_same_model(model, whole)

    with pytest.raises(ValueError, match="output_attentions needs one rank"):
        model(prompt(), output_attentions=True)
    with pytest.raises(ValueError, match="model's weights differ"):
        split(make("llama", seed=rank))
    with pytest.raises(ValueError, match="options of init_inference differ"):
        split(whole, weights=["int8", "float8"][rank])


@on_ranks(1, 2)
def test_bad_tokens_and_long_prompts(rank, size):
    for family in ("llama", "gpt2", "gpt-neo", "gemma2"):
        whole = make(family)
        model = split(whole)
        for token in (VOCABULARY, -1):
            with pytest.raises(ValueError, match=f"token id {token} is out of range.* 0 to 130"):
                model(torch.tensor([[3, token]]))
        with pytest.raises(ValueError, match=r"has 65 tokens, but this model's context is 64"):
            model(prompt(65))
        with pytest.raises(ValueError, match="context is 64"):
            model.generate(prompt(62), max_new_tokens=9)
        assert model(prompt(64)).logits.isfinite().all()

    model = split(make("gpt2"))
    for arguments, complaint in [
        ({"input_ids": prompt(0)}, "no tokens"),
        ({"input_ids": prompt().float()}, "must be integers"),
        ({"input_ids": prompt(), "attention_mask": torch.ones(1, 8)}, "mask must cover"),
        ({"input_ids": prompt(1), "position_ids": torch.tensor([[64]])}, "position 64 is out"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            model(**arguments)
    with pytest.raises(RuntimeError, match="has no state_dict"):
        model.state_dict()
    with pytest.raises(ValueError, match="already been through"):
        shoal.init_inference(model)


@on_ranks(2)
def test_a_failed_split_leaves_the_model_as_it_was(rank, size):
    model = make("llama")
    model.model.layers[1].mlp.down_proj.weight[0, -1] = torch.inf
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises((ValueError, RuntimeError), match=r"infinity.*layers.1.mlp.down_proj"):
        shoal.init_inference(model, dtype=torch.bfloat16, weights="int8")
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("inject", [True, False])
@on_ranks(3, killed=[1])
def test_a_dead_rank_is_named(rank, size, inject):
    torch.set_num_threads(2)
    model = split(make("llama"), replace_with_kernel_inject=inject)
    if rank == 1:
        # Between the check of the inputs and the first reduction.
        model.model.embed_tokens.forward = lambda _: die()
        model.model.rotary_emb.rope_type = "dynamic"
        model.model.rotary_emb.forward = lambda *_: die()
    start = time.monotonic()
    with pytest.raises(dist.DistBackendError, match=r"rank 1\b"):
        model.generate(prompt(), max_new_tokens=5)
    assert time.monotonic() - start < 30
