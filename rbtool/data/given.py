"""Objects that stand in a config, such as an agent's class that was passed to `rbtool.train`.

A config holds only text, so an object goes by a name that carries it. What is saved is the name
alone. That is the object's import path if it has one, and otherwise a stand-in such as
`<given>.MyAgent`, which says that the object must be given again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeGuard

_STAND_IN = "<given>."


class Given(str):
    """A name that carries what it names. `str(name)` is the text alone."""

    target: Callable[..., Any]

    @classmethod
    def of(cls, name: str, target: Callable[..., Any]) -> Self:
        given = cls(name)
        given.target = target
        return given

    def __deepcopy__(self, memo: object) -> Self:
        return self


def stand_in(value: object) -> str:
    """Name an object by its function or its class. Its repr is never used, as it may be secret."""
    while isinstance(value, partial):
        value = value.func
    name = getattr(value, "__name__", None)
    return _STAND_IN + (name.strip("<>") if isinstance(name, str) else f"{type(value).__name__}()")


def is_stand_in(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and name.startswith(_STAND_IN)


def is_missing(name: object) -> TypeGuard[str]:
    """Return whether this is a stand-in from a file, whose object has not been given again."""
    return is_stand_in(name) and not isinstance(name, Given)


def short_name(name: str) -> str:
    """Return the last part of an import path or of a stand-in."""
    return name.rpartition(".")[2]
