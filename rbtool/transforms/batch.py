"""One way to read and write the keys of a TensorDict, a tensorclass or a nested dict.

`EditableBatch` is what a built-in transform works on.
"""

import difflib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch import Tensor

from rbtool.containers import as_mapping, child, find, is_container
from rbtool.data.steps import Key, dotted
from rbtool.errors import InputError, one_line

Phase = Literal["batch", "reset", "step"]
"""What the data is: whole steps, or a collector's first observations or outcomes of a step."""

NEXT: Key = ("next",)
COLLECTOR_MASK: Key = ("collector", "mask")
"""False on the padding of a collector's stacked batch."""


class EditableBatch:
    """A shallow copy of some data, which a transform may change without touching its input.

    NumPy arrays are read as tensors, and a batch that held only arrays is given arrays back.

    Args:
        user: The name of the transform, for error messages.
    """

    def __init__(self, data: Any, user: str, phase: Phase = "batch") -> None:
        if not is_container(data):
            raise InputError(
                f"{user} works on a TensorDict, a tensorclass or a dict of tensors or arrays, "
                f"not on a {type(data).__name__}. Store the data under keys, or use a function."
            )
        self.data, self.user, self.phase = _shallow_copy(data), user, phase
        self.shape: torch.Size | None = None if isinstance(self.data, dict) else data.batch_size
        """The batch dimensions, or None for a plain dict, which does not state them."""
        self._holds_arrays = self.shape is None and not any(
            isinstance(value, Tensor) for _, value in self.leaves()
        )

    def __contains__(self, key: Key) -> bool:
        return find(self.data, key) is not None

    @property
    def ndim(self) -> int:
        """The number of batch dimensions. A plain dict is taken to have one."""
        return 1 if self.shape is None else len(self.shape)

    def dim(self, dim: int) -> int:
        """Return the tensor dimension that a user's `dim` means.

        In a collector, a positive one counts within a single environment's observation.
        """
        return dim + self.ndim if dim >= 0 and self.phase != "batch" else dim

    def real_rows(self) -> Tensor | None:
        """Return the mask that is false on a batch's padding, or None if it has no such mask."""
        for key in (("mask",), COLLECTOR_MASK):
            mask = find(self.data, key)
            if isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape == self.shape:
                return mask
        return None

    def get(self, key: Key) -> Any:
        """Return an entry as it is stored: a tensor, an array, a container or any other object."""
        value = find(self.data, key)
        if value is None:
            advice = _suggest_key(key, [known for known, _ in self.leaves()])
            raise InputError(f"{self.user} reads {spelled(key)}, which the data lacks. {advice}")
        return value

    def tensor(self, key: Key) -> Tensor:
        """Return an entry as a tensor. It may share the caller's memory, so do not change it."""
        value = self.get(key)
        if isinstance(value, Tensor):
            return value
        if not _is_numeric(value):
            raise InputError(
                f"{self.user} needs numbers at {spelled(key)}, not a {type(value).__name__}."
            )
        # torch takes neither read-only arrays nor negative strides.
        array = np.asarray(value)
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            array = array.copy()
        return torch.from_numpy(array)

    def leaves(self, key: Key = ()) -> Iterator[tuple[Key, Any]]:
        """Yield every value at or below `key`, leaving out the private keys at the root."""
        return _leaves(self.get(key) if key else self.data, key)

    def numeric_keys(self, key: Key = ()) -> list[Key]:
        return [found for found, value in self.leaves(key) if _is_numeric(value)]

    def apply(self, function: Callable[[Tensor], Tensor], pairs: Sequence[tuple[Key, Key]]) -> None:
        """For each pair of keys, write the function of the first one's tensor to the second."""
        # All are read first, since one pair may write what another reads.
        values = [self.tensor(source) for source, _ in pairs]
        for (source, target), value in zip(pairs, values, strict=True):
            try:
                result = function(value)
            except NotImplementedError:
                raise
            except (InputError, IndexError, RuntimeError) as error:
                raise InputError(
                    f"{self.user} cannot transform {spelled(source)}, of shape "
                    f"{list(value.shape)}: {one_line(error)}"
                ) from error
            self.set(target, result)

    def set(self, key: Key, value: Any) -> None:
        """Write an entry, and create the containers that lead to it."""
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
        """Remove an entry, and any container that this leaves empty."""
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


def spelled(key: Key) -> str:
    """Return the key as a caller would type it."""
    return repr(key[0] if len(key) == 1 else key)


def _suggest_key(key: Key, known: Sequence[Key]) -> str:
    if NEXT + key in known:
        return f"Did you mean {spelled(NEXT + key)}?"
    by_name = {dotted(option): option for option in known}
    if close := difflib.get_close_matches(dotted(key), by_name, n=1):
        return f"Did you mean {spelled(by_name[close[0]])}?"
    return f"It has: {', '.join(map(spelled, known)) or 'no keys'}."


def _is_numeric(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, Tensor | int | float)


def _leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if not is_container(node):
        yield key, node
        return
    for name in list(as_mapping(node).keys()):
        if isinstance(name, str) and (key or not name.startswith("_")):
            yield from _leaves(child(node, name), (*key, name))


def _shallow_copy(data: Any) -> Any:
    if not is_container(data):
        return data
    if isinstance(data, TensorDictBase) or is_tensorclass(data):
        return data.clone(recurse=False)
    return {name: _shallow_copy(value) for name, value in data.items()}
