"""Transformers' models and their files."""

import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig, StoppingCriteriaList
from transformers.utils.hub import cached_file

Name = str | os.PathLike[str]


def from_config(kind: Any, config: Any, dtype: torch.dtype | None) -> Any:
    return kind._from_config(config, dtype=dtype)


def generation_config_in_model_config(name: Name) -> GenerationConfig:
    return GenerationConfig.from_pretrained(
        name, config_file_name="config.json", _from_model_config=True
    )


def find_file(name: Name, file: str) -> str | None:
    """The path of one of a model's files, if it has that file."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def attention_of(config: Any) -> str | None:
    return config._attn_implementation  # type: ignore[no-any-return]


def wrap_stopping_criteria(
    model: Any, wrap: Callable[[StoppingCriteriaList], StoppingCriteriaList]
) -> None:
    """`generate` then stops by what `wrap` makes of all its criteria, the built-in ones too."""
    model._get_stopping_criteria = lambda *arguments, **named: wrap(
        type(model)._get_stopping_criteria(model, *arguments, **named)
    )
