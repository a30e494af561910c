"""The state that a checkpoint holds: objects that can be saved, and a seeded random stream."""

import inspect
import random
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
        return {name: state_of(getattr(self, name)) for name in self._state_names()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for name in self._state_names():
            if name not in state_dict:
                raise InputError(f"it has no '{name}'")
            setattr(self, name, restore(getattr(self, name), state_dict[name]))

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


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Restore the global generators of torch, NumPy and Python after a block."""
    before = plain_random_state()
    try:
        with torch.random.fork_rng(_gpus_in_use()):
            yield
    finally:
        set_plain_random_state(before)


def plain_random_state() -> tuple[Any, Any]:
    """Return the states of NumPy's and Python's global generators, which a user's code may use."""
    return np.random.get_state(legacy=False), random.getstate()


def set_plain_random_state(state: tuple[Any, Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])


@contextmanager
def all_seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for a job, and restore them after."""
    with random_state_kept():
        torch.manual_seed(seed)
        np.random.seed(np.random.SeedSequence(seed).generate_state(4))
        random.seed(seed)
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generators, which a user's network may draw from, and restore them."""
    with torch.random.fork_rng(_gpus_in_use()):
        # `torch.manual_seed` would also seed devices that are not in use yet, for good.
        torch.default_generator.manual_seed(seed)
        for gpu in _gpus_in_use():
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def state_names(owner: object, options: Collection[str] = ()) -> Iterator[str]:
    """Yield each of an object's attributes that can hold state.

    Those are tensors, generators, whatever has a `state_dict`, lists and dicts of such, and
    numbers. A number that is named like an option or a constructor's argument is left out.
    """
    options = {*options, *argument_names(owner)}
    for name, value in list(vars(owner).items()):
        is_counter = isinstance(value, int | float) and name.lstrip("_") not in options
        if is_counter or holds_state(value):
            yield name


def argument_names(owner: object) -> Iterator[str]:
    """Yield the arguments of the constructors of an object's class and of its bases."""
    for cls in type(owner).__mro__[:-1]:
        if "__init__" in vars(cls):
            yield from inspect.signature(vars(cls)["__init__"]).parameters


def holds_state(value: Any) -> bool:
    """Return whether a value is or contains a tensor, a generator or a `load_state_dict`."""
    if isinstance(value, list | tuple | dict):
        return any(map(holds_state, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Tensor | torch.Generator) or hasattr(value, "load_state_dict")


def state_of(value: Any) -> Any:
    """Return a value's state, as tensors and plain values."""
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, dict):
        return {name: state_of(member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [state_of(member) for member in value]
    return value.get_state() if isinstance(value, torch.Generator) else value


def restore(value: Any, saved: Any) -> Any:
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
        value.update({name: restore(value.get(name), member) for name, member in saved.items()})
    elif isinstance(value, list | tuple):
        members = [restore(*pair) for pair in zip(value, saved, strict=True)]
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
