"""Keeps the optimizer that a script gave to initialize() in touch with the one that trains."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import torch

from shoal._compat.optimizers import forget_scheduler, mark_as_watched

Keys = Mapping[torch.Tensor, torch.Tensor]


def twin_of(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Another object of the same class, with the same groups, state and hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    forget_scheduler(twin)
    return twin


class ScriptsOptimizer:
    """The first base class of the script's optimizer, once an engine has it.

    The object keeps its identity and its class's methods, but has no attributes of its own: they
    are those of `_store`, which updates the weights. `_front` is the engine's optimizer, which is
    `_store` or wraps it.
    """

    _front: Any
    _store: Any
    _keys: Callable[[], Keys]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_store"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state":
            value = self._state_from(value)
        setattr(self._store, name, value)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return copy.copy, (self._store,)

    def _state_from(self, given: Any) -> Any:
        if isinstance(given, _State):
            return given.stored
        if keys := self._keys():
            entries, given = dict(given), copy.copy(given)
            given.clear()
            given.update({keys.get(key, key): value for key, value in entries.items()})
        return given

    @property
    def state(self) -> Any:
        keys = self._keys()
        return _State(self._store.state, keys) if keys else self._store.state

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._front.add_param_group(param_group)

    def state_dict(self) -> Any:
        return self._front.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._front is not self._store and state_dict.keys() <= {"state", "param_groups"}:
            # It is plain torch's, so the wrapper's master weights and counters stay as they are.
            state_dict = {**self._front.state_dict(), **state_dict}
        self._front.load_state_dict(state_dict)

    @mark_as_watched
    def step(self, closure: object = None) -> NoReturn:
        raise RuntimeError(
            "shoal: this optimizer was given to initialize(), so the engine steps it. Call "
            "engine.step() in place of optimizer.step()."
        )


def connect(own: torch.optim.Optimizer, front: Any, store: Any, keys: Callable[[], Keys]) -> None:
    """`keys` gives the tensor that the state is kept under, for each that is not its own key."""
    kind = type(own)
    own.__class__ = type(kind.__name__, (ScriptsOptimizer, kind), {"__module__": kind.__module__})
    vars(own).clear()
    vars(own).update(_front=front, _store=store, _keys=keys)


def redirect(optimizer: Any, name: str, method: Callable[..., None]) -> None:
    """Gives one object another method, without keeping the method's owner alive."""
    target, owner = weakref.WeakMethod(method), weakref.ref(optimizer)

    def call(*arguments: Any, **named: Any) -> None:
        if alive := target():
            alive(*arguments, **named)
        else:
            getattr(type(owner()), name)(owner(), *arguments, **named)

    vars(optimizer)[name] = call


class _State(MutableMapping[torch.Tensor, Any]):
    """An optimizer's state, which also answers to the parameters that the script knows."""

    def __init__(self, stored: MutableMapping[torch.Tensor, Any], keys: Keys) -> None:
        self.stored, self._keys = stored, keys

    def __getitem__(self, key: torch.Tensor) -> Any:
        return self.stored[self._keys.get(key, key)]

    def __setitem__(self, key: torch.Tensor, value: Any) -> None:
        self.stored[self._keys.get(key, key)] = value

    def __delitem__(self, key: torch.Tensor) -> None:
        del self.stored[self._keys.get(key, key)]

    def __contains__(self, key: Any) -> bool:
        return self._keys.get(key, key) in self.stored

    def get(self, key: torch.Tensor, default: Any = None) -> Any:
        return self.stored.get(self._keys.get(key, key), default)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)
