"""`shoal generate`, and Transformers' pipelines."""

import os
import re
import sys
from unittest import mock

import torch
from ranks import on_ranks
from tiny_models import VOCABULARY, make
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, pipeline

import shoal
from shoal.cli import main


def make_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


@on_ranks(2)
def test_pipelines(rank, size):
    for family in ("llama", "gpt-neo"):
        options = {"tokenizer": make_tokenizer(), "do_sample": False, "max_new_tokens": 5}
        pipe = pipeline("text-generation", model=make(family), **options)
        expected = pipe("w5 w6")
        pipe.model = shoal.init_inference(pipe.model, mp_size=size, dtype=torch.float)
        assert pipe("w5 w6") == expected
        assert pipeline("text-generation", model=pipe.model, **options)("w5 w6") == expected


@on_ranks(1, backend=None)
def test_the_command(rank, size, tmp_path):
    model, folder = make("gpt2"), str(tmp_path / "model")
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)

    def run(*arguments, output=None):
        paths = tmp_path / "out", tmp_path / "err"
        out, err = output or paths[0].open("w"), paths[1].open("w")
        with out, err, mock.patch.multiple(sys, stdout=out, stderr=err):
            status = main(["generate", *arguments])
        return status, *(path.read_text() for path in paths)

    expected = model.generate(torch.tensor([[5, 6]]), max_length=64)[0, 2:]
    status, text, report = run(folder, "-n", "2", "w5 w6")
    assert (status, text.split()) == (0, [f"w{token}" for token in expected])
    assert re.fullmatch(r"prompt: 2 tokens in \S+ s; output: 62 tokens, \S+ tokens/s\n", report)

    sampling = [folder, "w5", "--temperature=2", "--seed=1", "-t9", "-wint8"]
    assert run(*sampling)[1] == run(*sampling)[1] != run(*sampling, "--seed=2")[1]

    for arguments, complaint in [
        ([folder, "w1 " * 70, "-n2"], "context is 64"),
        ([folder, " "], "no tokens"),
        ([folder, "w1", "--chat"], "no chat template"),
        ([str(tmp_path / "absent"), "w1", "-n2"], "absent"),
    ]:
        status, text, errors = run(*arguments)
        assert (status, text) == (1, "")
        assert complaint in errors
        assert "Traceback" not in errors

    reader, writer = os.pipe()
    os.close(reader)
    assert run(folder, "w5", "-n2", output=os.fdopen(writer, "w"))[::2] == (141, "")
