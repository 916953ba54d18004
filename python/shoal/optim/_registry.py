"""Which parameters this process's optimizers have."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch

# For each parameter of each owner: whether its gradient is taken out of .grad.
_holdings: WeakKeyDictionary[object, dict[torch.Tensor, bool]] = WeakKeyDictionary()


def add(owner: object, parameters: Iterable[torch.Tensor], *, are_taken: bool) -> None:
    _holdings.setdefault(owner, {}).update(dict.fromkeys(parameters, are_taken))


def is_held(parameter: torch.Tensor, *, other_than: object = None) -> bool:
    owners = (owner for owner, held in _holdings.items() if parameter in held)
    return any(isinstance(it, torch.optim.Optimizer) and it is not other_than for it in owners)


def with_ordinary_gradients() -> list[torch.Tensor]:
    return [p for held in list(_holdings.values()) for p, is_taken in held.items() if not is_taken]
