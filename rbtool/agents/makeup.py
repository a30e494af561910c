"""What an agent is made of, as far as a recording of its update depends on that."""

from collections.abc import Collection
from inspect import isfunction
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import nn

from rbtool.agents.state import Stateful

_PLAIN = (type(None), int, float, str, list, tuple, set, dict)
_KNOWN_PACKAGES = ("rbtool", "torch", "gymnasium")


class Makeup:
    """Every attribute of an agent and of its parts, such as settings, rates and tensors.

    Args:
        ignored: The agent's own attributes that are left out.
    """

    def __init__(self, agent: Stateful, ignored: Collection[str]) -> None:
        self._ignored = ignored
        self._classes: set[type] = {type(agent)}
        self._namespaces: dict[int, Collection[Any]] = {}
        for value in self._own_values(agent):
            self._explore(value)
        self._values = self._read(agent)
        self._tensors = [value for value in self._values if isinstance(value, torch.Tensor)]
        self._places = self._read_places()

    def describes(self, agent: Stateful) -> bool:
        """Whether nothing was assigned, moved or frozen since. A tensor's values may change."""
        values = self._read(agent)
        are_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return are_same and self._read_places() == self._places

    def is_built_in(self) -> bool:
        """Whether no class, method or part is the user's own."""
        classes = {base for cls in self._classes for base in cls.__mro__}
        methods = filter(isfunction, chain.from_iterable(vars(cls).values() for cls in classes))
        kinds = {type(value) for value in self._values if not isinstance(value, _PLAIN)}
        return all(
            code.__module__.partition(".")[0] in _KNOWN_PACKAGES
            for code in (*self._classes, *methods, *kinds)
        )

    def generators(self) -> set[torch.Generator]:
        return {value for value in self._values if isinstance(value, torch.Generator)}

    def _explore(self, value: Any) -> None:
        if isinstance(value, Stateful | nn.Module):
            self._classes.add(type(value))
            value = vars(value)
        if isinstance(value, dict) and id(value) not in self._namespaces:
            self._namespaces[id(value)] = value.values()
            for member in value.values():
                self._explore(member)

    def _own_values(self, agent: Stateful) -> list[Any]:
        return [value for name, value in vars(agent).items() if name not in self._ignored]

    def _read(self, agent: Stateful) -> list[Any]:
        return list(chain(self._own_values(agent), *self._namespaces.values()))

    def _read_places(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]
