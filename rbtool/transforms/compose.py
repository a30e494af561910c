"""Chains of transforms.

`Compose` runs transforms in order, and takes plain functions among them. A buffer keeps all of its
transforms in one `Compose`, with those for writes wrapped in `OnWrite`. `Chains` parts the two
kinds again for saving.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, overload

from tensordict import TensorDictBase

from rbtool.errors import InputError
from rbtool.options import Whole, checked
from rbtool.transforms.base import Transform

Function: TypeAlias = Callable[[Any], Any]
_WRITE_PREFIX = "write."
"""What the saved state of a write transform starts with."""


class Compose(Transform):
    """Runs transforms or other callables in order, and their inverses in reverse."""

    def __init__(
        self, *members: Function | Sequence[Function], transforms: Sequence[Function] | None = None
    ) -> None:
        super().__init__()
        if members and transforms is not None:
            raise InputError("Give Compose its transforms by position or as transforms, not both.")
        given: Any = members if transforms is None else transforms
        if len(members) == 1 and not callable(members[0]):
            given = members[0]
        if isinstance(given, str) or not isinstance(given, Sequence):
            raise InputError(f"transforms must be a list of callables, not {given!r}.")
        self.transforms = [as_transform(member) for member in given]

    def __call__(self, data: Any) -> Any:
        for transform in self.transforms:
            data = transform(data)
        return data

    @property
    def has_inverse(self) -> bool:
        return any(transform.has_inverse for transform in self.transforms)

    def inv(self, data: Any) -> Any:
        for transform in reversed(self.transforms):
            data = transform.inv(data)
        return data

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        for transform in self.transforms:
            root = transform.on_reset(root)
        return root

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        for transform in self.transforms:
            next = transform.on_step(root, next)
        return next

    def append(self, transform: Function) -> None:
        self.transforms.append(as_transform(transform))

    @checked
    def insert(self, index: Whole, transform: Function) -> None:
        """Insert before position `index`. Unlike a list, refuse a position beyond either end."""
        count = len(self)
        if not -count <= index <= count:
            raise InputError(
                f"index must be from {-count} to {count} to insert among {count} transforms, "
                f"not {index!r}."
            )
        self.transforms.insert(index, as_transform(transform))

    def state_dict(self) -> dict[str, Any]:
        return {
            f"{position}.{name}": value
            for position, transform in enumerate(self.transforms)
            for name, value in transform.state_dict().items()
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        states: dict[str, dict[str, Any]] = {str(position): {} for position in range(len(self))}
        for prefixed, value in state_dict.items():
            position, _, name = prefixed.partition(".")
            if position not in states:
                raise InputError(
                    f"The state '{prefixed}' belongs to none of these {len(self)} transforms. "
                    "Use the transforms that the state was saved from."
                )
            states[position][name] = value
        for transform, own in zip(self.transforms, states.values(), strict=True):
            transform.load_state_dict(own)

    def forget(self) -> None:
        for transform in self.transforms:
            transform.forget()

    def __len__(self) -> int:
        return len(self.transforms)

    def __iter__(self) -> Iterator[Transform]:
        return iter(self.transforms)

    @overload
    def __getitem__(self, index: int) -> Transform: ...
    @overload
    def __getitem__(self, index: slice) -> "Compose": ...
    def __getitem__(self, index: int | slice) -> Transform:
        if isinstance(index, slice):
            return Compose(transforms=self.transforms[index])
        return self.transforms[index]

    def __repr__(self) -> str:
        return f"Compose({', '.join(map(repr, self.transforms))})"


class FunctionTransform(Transform):
    """Calls a function on the data. A function that returns None has changed it in place."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def __call__(self, data: Any) -> Any:
        result = self.function(data)
        return data if result is None else result

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


class OnWrite(Transform):
    """Runs a transform on rows that are being written, and its inverse on samples."""

    def __init__(self, transform: Function) -> None:
        super().__init__()
        self.transform = as_transform(transform)

    def __call__(self, data: Any) -> Any:
        return self.transform.inv(data)

    @property
    def has_inverse(self) -> bool:
        return True

    def inv(self, data: Any) -> Any:
        return self.transform(data)

    def state_dict(self) -> dict[str, Any]:
        return self.transform.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.transform.load_state_dict(state_dict)

    def forget(self) -> None:
        self.transform.forget()

    def __repr__(self) -> str:
        return f"OnWrite({self.transform!r})"


class Chains:
    """A buffer's transforms for samples and for writes, each flat and in the order they run.

    State is saved by position in these, so it loads however the transforms were put together.
    """

    def __init__(self, transforms: Compose) -> None:
        flat = list(_flat(transforms))
        writes = [one.transform for one in reversed(flat) if isinstance(one, OnWrite)]
        self.by_option = {
            "transform": Compose([one for one in flat if not isinstance(one, OnWrite)]),
            "write_transform": Compose(list(_flat(writes))),
        }

    def names(self) -> dict[str, list[str]]:
        """Return the transforms' names, under the buffer's option that takes each chain."""
        return {
            option: [code_name(getattr(one, "function", one)) for one in chain]
            for option, chain in self.by_option.items()
            if len(chain)
        }

    def state_dict(self) -> dict[str, Any]:
        samples, writes = (chain.state_dict() for chain in self.by_option.values())
        return samples | {_WRITE_PREFIX + name: value for name, value in writes.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for chain, own in zip(self.by_option.values(), _split(state_dict), strict=True):
            if len(chain):
                chain.load_state_dict(own)

    def warn_of_unused(self, state: Mapping[str, Any]) -> None:
        """Warn of saved state for a chain that this buffer does not have."""
        for (option, chain), own in zip(self.by_option.items(), _split(state), strict=True):
            if own and not len(chain):
                warnings.warn(
                    f"What the saved {option} had learned was not loaded, since there is none "
                    f"here. Construct the buffer with {option}=... to keep it.",
                    stacklevel=3,
                )


def as_transform(function: Function) -> Transform:
    """Return a Transform as it is, and wrap any other callable as one."""
    if isinstance(function, Transform):
        return function
    if isinstance(function, type) and issubclass(function, Transform):
        raise InputError(f"A transform must be an instance: write {function.__name__}(...).")
    if not callable(function):
        raise InputError(f"A transform must be a Transform or a callable, not {function!r}.")
    return FunctionTransform(function)


def code_name(function: Any) -> str:
    """Return the name by which a save refers to a function or a transform."""
    return str(getattr(function, "__name__", type(function).__name__))


def _flat(transforms: Iterable[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        if type(transform) is Compose:
            yield from _flat(transform)
        else:
            yield transform


def _split(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the state of the chain for samples, and that of the chain for writes."""
    samples: dict[str, Any] = {}
    writes: dict[str, Any] = {}
    for name, value in state.items():
        own = writes if name.startswith(_WRITE_PREFIX) else samples
        own[name.removeprefix(_WRITE_PREFIX)] = value
    return samples, writes
