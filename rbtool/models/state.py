"""The state that a checkpoint holds: objects that can be saved, and a seeded random stream."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import InstanceOf
from torch import Tensor

from rbtool.data.damage import expect, refuse
from rbtool.errors import InputError
from rbtool.options import CountOrZero, Range, checked

# A counter may become another kind of number as an agent runs.
_SAVED_NUMBER: Any = (
    Annotated[int, Range(-(2**63), 2**63)] | bool | InstanceOf[float] | np.number | Tensor
)


class Stateful:
    """An object whose state is the attributes that `STATE` names.

    Checkpoints store the state under those names, so renaming one takes a migration.
    """

    STATE: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        """Return the state. As with torch's modules, the tensors are the live ones."""
        return {name: _state_of(getattr(self, name)) for name in self._state_names()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name in self._state_names():
            if name not in state_dict:
                raise InputError(f"it has no '{name}'")
            setattr(self, name, _restore(getattr(self, name), state_dict[name]))

    def _state_names(self) -> Iterable[str]:
        return self.STATE


class Randomness(Stateful):
    """The random numbers of one seed, so that training never uses torch's global generator."""

    STATE = ("generator",)

    @checked
    def __init__(self, seed: CountOrZero, device: torch.device) -> None:
        weight_seed, noise_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        self.device = device
        # Weights are drawn on the CPU, so that a seed starts alike on every device.
        self.weight_generator = torch.Generator().manual_seed(weight_seed)
        noise_device = "cpu" if device.type == "meta" else device
        self.generator = torch.Generator(noise_device).manual_seed(noise_seed)

    def normal(self, *shape: int) -> Tensor:
        return self._empty(shape).normal_(generator=self.generator)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self._empty(shape).uniform_(low, high, generator=self.generator)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)


def _state_of(value: Any) -> Any:
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, dict):
        return {name: _state_of(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_state_of(member) for member in value]
    return value.get_state() if isinstance(value, torch.Generator) else value


def _restore(value: Any, saved: Any) -> Any:
    """Return the value with its saved state. Tensors change in place, as optimisers hold them."""
    expect(saved, _saved_type(value), "a part of its state")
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
        value.update({name: _restore(value.get(name), member) for name, member in saved.items()})
    elif isinstance(value, list | tuple):
        members = [_restore(*pair) for pair in zip(value, saved, strict=True)]
        return value if isinstance(value, tuple) else members
    else:
        return saved
    return value


def _saved_type(value: Any) -> Any:
    """Return the type that a value's saved state must have."""
    if isinstance(value, Tensor | torch.Generator):
        return Tensor
    if isinstance(value, Stateful | torch.nn.Module):
        return dict[str, Any]
    if isinstance(value, int | float):
        return _SAVED_NUMBER
    if isinstance(value, list | tuple):
        return list | tuple
    return dict if isinstance(value, dict) else Any


def _restore_generator(generator: torch.Generator, saved: Tensor) -> None:
    if saved.dtype != torch.uint8 or saved.ndim != 1:
        refuse("its random state", saved, "bytes")
    if saved.shape == generator.get_state().shape:
        generator.set_state(saved)
    else:  # It was saved on another kind of device, whose stream cannot be continued here.
        generator.manual_seed(int(saved.long().mul(torch.arange(len(saved)) + 1).sum()))
