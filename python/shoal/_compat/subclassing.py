"""Gives names of Shoal's to the private members of a base class."""

from operator import attrgetter
from typing import Any


class _Override:
    def __init__(self, private: str) -> None:
        self._private = private

    def __set_name__(self, owner: type[Any], name: str) -> None:
        def inherited(instance: Any, /, *arguments: Any, **named: Any) -> Any:
            return getattr(super(owner, instance), self._private)(*arguments, **named)

        def redirect(instance: Any, /, *arguments: Any, **named: Any) -> Any:
            return getattr(instance, name)(*arguments, **named)

        setattr(owner, name, inherited)
        setattr(owner, self._private, redirect)


def overridable(private: str) -> Any:
    """A method that the library calls in place of `private`, and that does what `private` did."""
    return _Override(private)


def alias(private: str) -> Any:
    """A property that reads and writes the attribute `private`."""
    return property(attrgetter(private), lambda instance, value: setattr(instance, private, value))
