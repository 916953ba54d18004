"""Takes a loss scale out of the gradients of every Shoal optimizer that backward reaches."""

import contextlib
from collections.abc import Iterator, Sequence
from weakref import WeakKeyDictionary

import torch

from shoal._native import native
from shoal.optim._placeholder import ShardedGradient

#: Each optimizer's parameters whose gradients stay in .grad. The native hooks unscale the others.
plain_parameters: WeakKeyDictionary[object, Sequence[torch.Tensor]] = WeakKeyDictionary()


@contextlib.contextmanager
def undoing(scale: float) -> Iterator[None]:
    earlier = {
        parameter: parameter.grad
        for parameters in plain_parameters.values()
        for parameter in parameters
        if not isinstance(parameter.grad, ShardedGradient)
    }
    for parameter in earlier:
        parameter.grad = None
    native.set_backward_scale(scale)
    try:
        yield
    finally:
        native.set_backward_scale(1)
        for parameter, before in earlier.items():
            if parameter.grad is None:
                parameter.grad = before
            elif not isinstance(parameter.grad, ShardedGradient):  # A newer optimizer has it.
                added = parameter.grad / scale
                parameter.grad = added if before is None else before + added
