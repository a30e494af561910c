"""One way to read and write the keys of every kind of batch."""

import difflib
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rbtool.data.steps import Key, dotted, to_key
from rbtool.errors import InputError

NestedKey: TypeAlias = str | Sequence[str]
Keys: TypeAlias = str | Sequence[NestedKey]
Pair: TypeAlias = tuple[Key, Key]
"""The key to read and the key to write."""

NEXT: Key = ("next",)
COLLECTOR_MASK: Key = ("collector", "mask")
"""False on the padding of a collector's stacked batch."""
FLAGS = ("terminated", "truncated", "done")


def as_keys(name: str, keys: object) -> list[Key]:
    if isinstance(keys, str):
        return [to_key(name, keys)]
    if not isinstance(keys, Sequence):
        raise InputError(f"{name} must be a key or a list of keys, not {keys!r}.")
    return [to_key(name, key) for key in keys]


def matching_keys(name: str, keys: object, others_name: str, others: list[Key]) -> list[Key]:
    """One key for each of `others`, which are also the default."""
    parsed = list(others) if keys is None else as_keys(name, keys)
    if len(parsed) != len(others):
        raise InputError(
            f"{name} must have one key for each of the {len(others)} in {others_name}, "
            f"not {len(parsed)}. Put a nested key in a list of its own: [['next', 'reward']]."
        )
    return parsed


def without_next(key: Key) -> Key:
    return key[1:] if len(key) > 1 and key[0] == "next" else key


def is_outcome(key: Key) -> bool:
    """Whether the name is that of a reward or an end flag, which no reset has."""
    return key[-1] in FLAGS or any("reward" in part for part in key)


def private_key(purpose: str) -> str:
    """A new name for state that a collector carries from step to step and never stores."""
    return f"_{purpose}_{uuid.uuid4().hex[:12]}"


def spelled(key: Key) -> str:
    """The key as a caller would type it."""
    return repr(key[0] if len(key) == 1 else key)


def nearest_key(key: Key, known: Iterable[Key]) -> str:
    by_name = {dotted(option): option for option in known}
    if dotted(NEXT + key) in by_name:
        return f"Did you mean {spelled(NEXT + key)}?"
    close = difflib.get_close_matches(dotted(key), by_name, n=1)
    if close:
        return f"Did you mean {spelled(by_name[close[0]])}?"
    return f"It has: {', '.join(map(spelled, by_name.values())) or 'no keys'}."


def is_container(value: Any) -> bool:
    if type(value) is TensorDict or isinstance(value, dict):
        return True
    if isinstance(value, Tensor) or is_non_tensor(value):
        return False
    return isinstance(value, TensorDictBase | Mapping) or bool(is_tensorclass(value))


def child(node: Any, name: str) -> Any:
    """None where `node` lacks the name, or is no container."""
    if type(node) is TensorDict:
        return node._tensordict.get(name)
    if not is_container(node):
        return None
    return (node if isinstance(node, Mapping | TensorDictBase) else node._tensordict).get(
        name, None
    )


def find(node: Any, key: Key, *, attributes: bool = False) -> Any:
    """What is under `key`, or None. With `attributes`, any object's count as its keys."""
    for name in key:
        plain = attributes and not is_container(node)
        node = getattr(node, name, None) if plain else child(node, name)
    return node


Phase = Literal["batch", "reset", "step"]


class EditableBatch:
    """A shallow copy of some data, for the transform named `user` to change.

    NumPy arrays are read as tensors, and a batch that held only arrays is given arrays back.
    """

    def __init__(self, data: Any, user: str, phase: Phase = "batch") -> None:
        if not is_container(data):
            raise InputError(
                f"{user} works on a TensorDict, a tensorclass or a dict of tensors or arrays, "
                f"not on a {type(data).__name__}. Store the data under keys, or use a function."
            )
        self.data, self.user, self.phase = _shallow_copy(data), user, phase
        self.shape: torch.Size | None = None if isinstance(self.data, dict) else data.batch_size
        """The batch dimensions, which a plain dict does not state."""
        self._holds_arrays = self.shape is None and not any(
            isinstance(value, Tensor) for _, value in self.leaves()
        )

    def __contains__(self, key: Key) -> bool:
        return find(self.data, key) is not None

    @property
    def ndim(self) -> int:
        """How many dimensions are the batch's. A plain dict is taken to have one."""
        return 1 if self.shape is None else len(self.shape)

    def dim(self, dim: int) -> int:
        """In a collector, a positive dimension is that of one environment's observation."""
        return dim + self.ndim if dim >= 0 and self.phase != "batch" else dim

    def real_rows(self) -> Tensor | None:
        """False on the padding of a slice sample or a stacked batch. None where there is none."""
        for key in (("mask",), COLLECTOR_MASK):
            mask = find(self.data, key)
            if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == self.shape:
                return mask
        return None

    def get(self, key: Key) -> Any:
        """The entry as it is stored: a tensor, an array, a container or any other object."""
        value = find(self.data, key)
        if value is None:
            advice = nearest_key(key, (known for known, _ in self.leaves()))
            raise InputError(f"{self.user} reads {spelled(key)}, which the data lacks. {advice}")
        return value

    def tensor(self, key: Key) -> Tensor:
        """May share memory with the caller's data, so must not be changed in place."""
        value = self.get(key)
        if isinstance(value, Tensor):
            return value
        if not is_numeric(value):
            raise InputError(
                f"{self.user} needs numbers at {spelled(key)}, not a {type(value).__name__}."
            )
        # torch takes neither read-only arrays nor negative strides.
        array = np.asarray(value)
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        return torch.from_numpy(array)

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, Any]]:
        """Every value at or below `key`. Private keys at the root are left out."""
        return _leaves(self.get(key) if key else self.data, key)

    def numeric_keys(self, key: Key = ()) -> list[Key]:
        return [found for found, value in self.leaves(key) if is_numeric(value)]

    def set(self, key: Key, value: Any) -> None:
        node = self.data
        for name in key[:-1]:
            if child(node, name) is None:
                empty = {} if isinstance(node, dict) else TensorDict({}, node.batch_size)
                self._set_child(node, name, empty, key)
            node = child(node, name)
            if not is_container(node):
                raise InputError(f"{self.user} cannot write {spelled(key)}: '{name}' is a value.")
        self._set_child(node, key[-1], value, key)

    def remove(self, key: Key) -> None:
        """Containers that this leaves empty go too."""
        if key not in self:
            return
        parent = find(self.data, key[:-1])
        if is_tensorclass(parent):
            parent.set(key[-1], None)
            return
        del parent[key[-1]]
        if len(key) > 1 and not list(parent.keys()):
            self.remove(key[:-1])

    def _set_child(self, node: Any, name: str, value: Any, key: Key) -> None:
        if isinstance(node, dict):
            as_array = self._holds_arrays or isinstance(node.get(name), np.ndarray)
            node[name] = value.numpy() if as_array and isinstance(value, Tensor) else value
            return
        if is_tensorclass(node) and name not in node.__dataclass_fields__:
            raise InputError(
                f"{self.user} writes {spelled(key)}, but {type(node).__name__} has no such "
                f"field. Add the field, or write to one that it has."
            )
        if isinstance(value, Tensor) and value.shape[: node.ndim] != node.batch_size:
            raise InputError(
                f"{self.user} gave {spelled(key)} the shape {list(value.shape)}, which loses the "
                f"batch dimensions {list(node.batch_size)}. Check its dimensions."
            )
        node.set(name, value)


def is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float)


def _leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if not is_container(node):
        yield key, node
        return
    members = node if isinstance(node, dict | TensorDictBase) else node._tensordict
    for name in list(members.keys()):
        if isinstance(name, str) and (key or not name.startswith("_")):
            yield from _leaves(child(node, name), (*key, name))


def _shallow_copy(data: Any) -> Any:
    if not is_container(data):
        return data
    if isinstance(data, TensorDictBase) or is_tensorclass(data):
        return data.clone(recurse=False)
    return {name: _shallow_copy(value) for name, value in data.items()}
