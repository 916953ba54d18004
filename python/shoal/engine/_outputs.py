"""Learns that backward has reached what a model returned."""

from collections.abc import Callable

import torch

from shoal._compat.tensors import tree_map_only


def before_backward(output: object, call: Callable[[], None]) -> None:
    """`call` runs once for each tensor in `output` that gets a gradient."""

    def watch(tensor: torch.Tensor) -> None:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda _: call())

    tree_map_only(torch.Tensor, watch, output)
