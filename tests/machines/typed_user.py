"""A user's script, for `mypy --strict` against the installed wheel. It is not run.

Each ignored error must occur, or mypy reports the comment as unused.
"""

from typing import assert_type

import numpy as np
import torch
from torch import nn

import shoal


def train(model: nn.Linear) -> None:
    shoal.init()
    assert_type(shoal.empty(3, 4, dtype=torch.bfloat16), torch.Tensor)
    optimizer = shoal.optim.AdamW(model.parameters(), lr=1e-4, max_grad_norm=1.0)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    assert_type(optimizer.grad_norm, float | None)
    shoal.save_checkpoint("folder", model, optimizer)
    assert_type(shoal.float8.convert(model, recipe="rowwise"), shoal.float8.Report)

    engine, _, _, _ = shoal.initialize(model=model, config="ds_config.json")
    assert_type(engine.get_lr(), list[float])

    shoal.emtpy(3)  # type: ignore[attr-defined]
    shoal.optim.AdamW(model.parameters(), lr="fast")  # type: ignore[arg-type]
    optimizer.step(3)  # type: ignore[arg-type]


def infer(module: nn.Linear, tokens: torch.Tensor) -> None:
    assert_type(shoal.init_inference(module), nn.Linear)
    model = shoal.init_inference("gpt2", dtype=torch.bfloat16, weights="float8")
    model.generate(tokens, max_new_tokens=8)
    assert_type(model.dtype, torch.dtype)


def reduce() -> None:
    comm = shoal.Communicator.from_env()
    assert_type(comm.rank, int)
    comm.all_reduce(np.ones(3), op="avg")
    assert_type(comm.isend(np.ones(3), 1).wait(), bool)
    comm.all_reduce(np.ones(3), op="mean")  # type: ignore[arg-type]
