"""Saving and restoring all that an agent has learned."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor

from rbtool.data.damage import expect, refuse
from rbtool.errors import InputError
from rbtool.options import Range


class Stateful:
    """Its state is the attributes in `STATE`, or by default all that can hold any.

    Those are tensors, generators, whatever has a `state_dict`, lists and dicts of such, and numbers
    that are not named like an option. So a subclass's own networks and counters are saved too.
    """

    STATE: ClassVar[tuple[str, ...] | None] = None

    def state_dict(self) -> dict[str, Any]:
        """As with torch's modules, the tensors are the live ones."""
        return {name: _state_of(value) for name, value in self._members().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name, value in self._members().items():
            if name not in state_dict:
                raise InputError(f"it has no '{name}'")
            setattr(self, name, _restored(value, state_dict[name]))

    def _members(self) -> dict[str, Any]:
        if self.STATE is not None:
            return {name: getattr(self, name) for name in self.STATE}
        constructors = (
            vars(cls)["__init__"] for cls in type(self).__mro__[:-1] if "__init__" in vars(cls)
        )
        options = {name for one in constructors for name in inspect.signature(one).parameters}
        return {
            name: value
            for name, value in vars(self).items()
            if _holds_state(value)
            or (isinstance(value, int | float) and name.lstrip("_") not in options)
        }


def _holds_state(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_state, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | torch.Generator) or hasattr(value, "load_state_dict")


def _state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, dict):
        return {name: _state_of(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_state_of(member) for member in value]
    return value.get_state() if isinstance(value, torch.Generator) else value


def _restored(value: Any, saved: Any) -> Any:
    """In place wherever that is possible, since optimisers hold on to their tensors."""
    expect(saved, _kind_of(value), "a part of its state")
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(saved)
    elif isinstance(value, torch.Generator):
        _restore_generator(value, saved)
    elif isinstance(value, Tensor):
        if value.shape != saved.shape:
            raise InputError("its networks are of another size")
        if value.is_floating_point() != saved.is_floating_point():
            refuse("a part of its state", saved, str(value.dtype))
        value.detach().copy_(saved)
    elif isinstance(value, dict):
        value.update({name: _restored(value.get(name), member) for name, member in saved.items()})
    elif isinstance(value, list | tuple):
        members = [_restored(*pair) for pair in zip(value, saved, strict=True)]
        return value if isinstance(value, tuple) else members
    else:
        return saved
    return value


def _kind_of(value: Any) -> Any:
    """Return the type of its saved state. Other attributes may change type as an agent runs."""
    if isinstance(value, Tensor | torch.Generator):
        return Tensor
    if isinstance(value, Stateful | torch.nn.Module):
        return dict[str, Any]
    if isinstance(value, int | float):
        return (
            Annotated[int, Range(-(2**63), 2**63)] | bool | InstanceOf[float] | np.number | Tensor
        )
    if isinstance(value, list | tuple):
        return list | tuple
    return dict if isinstance(value, dict) else Any


def _restore_generator(generator: torch.Generator, saved: Tensor) -> None:
    if saved.dtype != torch.uint8 or saved.ndim != 1:
        refuse("its random state", saved, "bytes")
    if saved.shape == generator.get_state().shape:
        generator.set_state(saved)
    else:  # Saved on another kind of device, whose stream cannot be continued here.
        generator.manual_seed(int(saved.long().mul(torch.arange(len(saved)) + 1).sum()))
