import re
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune.py"
TEXT = "the quick brown fox jumps over the lazy dog\n" * 20


def save_tiny_model(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: i for i, token in enumerate(["<|endoftext|>", *"ĠĊ", *sorted(set(TEXT))])}
    GPT2Tokenizer(vocabulary, []).save_pretrained(folder)
    sizes = {"vocab_size": len(vocabulary), "n_embd": 32, "n_layer": 1, "n_head": 2}
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(folder)


def test_it_trains_on_two_ranks_resumes_on_one_process_and_exports(run_python, torchrun, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    save_tiny_model(tmp_path / "tiny")
    text, output = tmp_path / "my notes.txt", tmp_path / "tuned"
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    command = [EXAMPLE, text, "--model", tmp_path / "tiny", "--output", output, "--length=16"]
    for launcher, steps in [(torchrun(2), range(1, 41)), ([], range(41, 81))]:
        finished = run_python(*launcher, *command, "--lr=0.01", f"--steps={steps[-1]}")
        assert finished.returncode == 0, finished.stderr
        assert re.findall(r"^step (\d+)", finished.stdout, re.MULTILINE) == list(map(str, steps))

    tokens = AutoTokenizer.from_pretrained(output)(TEXT[:16], return_tensors="pt").input_ids
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder)(tokens, labels=tokens).loss
        for folder in (tmp_path / "tiny", output)
    )
    assert after < before / 2
