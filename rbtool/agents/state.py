"""Saving and restoring all that an agent has learned."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from rbtool.errors import InputError


class Stateful:
    """Its state is the attributes in `STATE`, or by default all that can hold any.

    Those are tensors, generators, numbers and whatever has a `state_dict`, so a subclass's own
    networks, optimisers and counters are saved without more ado.
    """

    STATE: ClassVar[tuple[str, ...] | None] = None

    def state_dict(self) -> dict[str, Any]:
        """As with torch's modules, the tensors are the live ones."""
        return {name: _state_of(value) for name, value in self._members().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in self._members().items():
            if name not in state:
                raise InputError(f"it has no '{name}'")
            saved = state[name]
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(saved)
            elif isinstance(value, torch.Generator):
                _restore_generator(value, saved)
            elif isinstance(value, Tensor):
                if value.shape != saved.shape:
                    raise InputError("its networks are of another size")
                value.detach().copy_(saved)
            else:
                setattr(self, name, saved)

    def _members(self) -> dict[str, Any]:
        if self.STATE is not None:
            return {name: getattr(self, name) for name in self.STATE}
        return {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, Tensor | torch.Generator | int | float)
            or hasattr(value, "load_state_dict")
        }


def _state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    return value.get_state() if isinstance(value, torch.Generator) else value


def _restore_generator(generator: torch.Generator, saved: Tensor) -> None:
    if saved.shape == generator.get_state().shape:
        generator.set_state(saved)
    else:  # Saved on another kind of device, whose stream cannot be continued here.
        generator.manual_seed(int(saved.long().mul(torch.arange(len(saved)) + 1).sum()))
