"""Nested data, such as a TensorDict or a dict of tuples, as flat arrays and a structure.

`flatten` takes data apart into one array for each key, and `describe` records its structure as a
`Tree`. `Tree.build` puts arrays back together, so a sample is of the kind that was written.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, Self, TypeAlias, get_args

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.buffers.tensors import CPU, Leaf, to_host, to_leaf, to_tensor
from rbtool.containers import as_mapping, entries, is_tensor_collection, unchecked_tensordict
from rbtool.data import values
from rbtool.data.damage import MalformedError, SavedShape, decoding, expect, refuse
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError

NUMBERS = (bool, int, float, complex)
_IMMUTABLE = (str, bytes, int, float, bool, type(None))
_ContainerKind: TypeAlias = Literal["tensordict", "dict", "list", "tuple"]
_LeafKind: TypeAlias = Literal["tensor", "array", "object", "number", "array_number"]
_LEAVES = get_args(_LeafKind)
_SavedTree = TypedDict(
    "_SavedTree",
    {
        "kind": Literal[_ContainerKind, _LeafKind],
        "shape": NotRequired[SavedShape],
        "class": NotRequired[str],
    },
)


@dataclass(frozen=True, slots=True)
class Tree:
    """The structure of one item."""

    kind: str
    """A container ("tensordict", "dict", "list", "tuple") or a leaf ("tensor", "array", "object").

    A Python number is a "number", which batches as a tensor, or beside arrays an "array_number".
    """
    key: Key = ()
    children: tuple[tuple[Any, "Tree"], ...] = ()
    shape: tuple[int, ...] = ()
    """A TensorDict's batch dimensions within one item, such as a trajectory's time."""
    cls: Any = None
    """The tensorclass or named tuple to come back as."""

    def build(self, leaves: Mapping[Key, Any], shape: tuple[int, ...], device: Any = CPU) -> Any:
        """Return data of this structure, made of leaves whose leading dimensions are `shape`."""
        kind = self.kind
        if kind == "tensordict":
            built = self._build_tensordict(leaves, shape, device)
            return built if self.cls is None else self.cls.from_tensordict(built)
        if kind in ("dict", "list", "tuple"):
            members = {name: child.build(leaves, shape, device) for name, child in self.children}
            if kind == "dict":
                return members
            if self.cls is not None:
                return self.cls(*members.values())
            return (list if kind == "list" else tuple)(members.values())
        leaf = leaves[self.key]
        if kind == "object":
            return leaf.tolist()
        if kind.endswith("number") and not shape:
            return leaf.item()
        return to_host(leaf)[()] if kind.startswith("array") else to_tensor(leaf).to(device)

    def _build_tensordict(
        self, leaves: Mapping[Key, Any], shape: tuple[int, ...], device: torch.device
    ) -> TensorDict:
        members, on_host, from_numpy = {}, device is CPU, torch.from_numpy
        for name, child in self.children:
            kind = child.kind
            if kind == "tensor" and on_host:
                try:
                    members[name] = from_numpy(leaves[child.key])
                except TypeError:  # NumPy has no bfloat16 that torch knows.
                    members[name] = to_tensor(leaves[child.key])
            elif kind == "tensordict" and child.cls is None:
                members[name] = child._build_tensordict(leaves, shape, device)
            elif kind == "object":
                members[name] = _non_tensor(leaves[child.key])
            else:
                members[name] = child.build(leaves, shape, device)
        return unchecked_tensordict(members, torch.Size(shape + self.shape), device)

    def find(self, key: Key) -> "Tree | None":
        """Return the part of this structure that lies under a key, if there is one."""
        if key == self.key:
            return self
        inner = (child for _, child in self.children if key[: len(child.key)] == child.key)
        return next((child.find(key) for child in inner), None)

    def leaves(self, shape: tuple[int, ...] = ()) -> Iterator[tuple["Tree", tuple[int, ...]]]:
        """Yield each leaf, with the dimensions that its TensorDicts make it start with."""
        if self.kind in _LEAVES:
            yield self, shape
        for _, child in self.children:
            yield from child.leaves(max(shape, self.shape, key=len))

    def expect_fields(self, fields: Mapping[Key, Any], batch_dims: int) -> None:
        """Raise `MalformedError` unless `build` can take these saved arrays, and uses them all."""
        leaves = list(self.leaves())
        if {leaf.key for leaf, _ in leaves} != set(fields):
            raise MalformedError("the items' structure names other fields than were saved")
        for leaf, start in leaves:
            field = fields[leaf.key]
            shape = field.shape[batch_dims:]
            fits = shape[: len(start)] == start and not (leaf.kind.endswith("number") and shape)
            if leaf.kind in ("tensor", "number"):
                fits &= field.dtype.char in "?bBhHiIlLqQefdFD" or field.dtype == values.BFLOAT16
            if not fits:
                refuse(f"'{dotted(leaf.key) or 'item'}'", field, f"what a {leaf.kind} field holds")

    def classes(self) -> list[type]:
        """Return the tensorclasses and named tuples that occur in this structure."""
        own = [] if self.cls is None else [self.cls]
        return own + [cls for _, child in self.children for cls in child.classes()]

    def to_json(self) -> dict[str, Any]:
        entry = {
            "kind": self.kind,
            "children": [[values.to_json(name), child.to_json()] for name, child in self.children],
            "shape": list(self.shape),
            "class": self.cls and self.cls.__qualname__,
        }
        return {name: value for name, value in entry.items() if value}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any], types: Iterable[type] = (), key: Key = ()) -> Self:
        """Read a saved structure. Its classes are looked up among `types`, never imported."""
        expect(entry, _SavedTree, "the items' structure")
        with decoding("the items' structure"):
            named = {values.from_json(name): child for name, child in entry.get("children", ())}
        if entry["kind"] == "tensordict":
            expect(list(named), list[str], "a TensorDict's keys")
        has_namesakes = len(set(map(str, named))) < len(entry.get("children", ()))
        if has_namesakes or (named and entry["kind"] in _LEAVES):
            raise MalformedError(f"'{dotted(key) or 'item'}' has members that it cannot have")
        children = [
            (name, cls.from_json(child, types, (*key, str(name)))) for name, child in named.items()
        ]
        known = {known.__qualname__: known for known in types}.get(entry.get("class", ""))
        if "class" in entry and known is None:
            warnings.warn(
                f"The rows were saved as {entry['class']}, and come back as a plain "
                f"{entry['kind']}. Pass types=[{entry['class']}] to get the class back.",
                stacklevel=2,
            )
        return cls(entry["kind"], key, tuple(children), tuple(entry.get("shape", ())), known)

    @classmethod
    def of_steps(cls, dtypes: Mapping[Key, np.dtype[Any]], key: Key = ()) -> Self:
        """Return the structure of a TensorDict that holds these fields."""
        if key in dtypes:
            return cls("object" if dtypes[key].hasobject else "tensor", key)
        names = dict.fromkeys(field[len(key)] for field in dtypes if field[: len(key)] == key)
        children = tuple((name, cls.of_steps(dtypes, (*key, name))) for name in names)
        return cls("tensordict", key, children)


def describe(data: Any, batched: bool, key: Key = ()) -> Tree:
    """Return the structure of an item, or of each item in a batch."""
    members = _members(data, batched)
    if members is None:
        return Tree(_leaf_kind(data, batched), key)
    children = tuple((name, describe(child, batched, (*key, str(name)))) for name, child in members)
    if is_tensor_collection(data):
        cls = None if isinstance(data, TensorDictBase) else type(data)
        return Tree("tensordict", key, children, tuple(data.batch_size[batched:]), cls)
    if len({child.key for _, child in children}) < len(children):
        raise InputError(
            f"Two of the keys {[name for name, _ in children]} are the same as text. Rename one."
        )
    if any(child.kind == "array" for _, child in children):
        children = tuple(
            (name, Tree("array_number", child.key) if child.kind == "number" else child)
            for name, child in children
        )
    if isinstance(data, tuple):
        return Tree("tuple", key, children, cls=type(data) if hasattr(data, "_fields") else None)
    return Tree("list" if isinstance(data, list) else "dict", key, children)


def flatten(data: Any, batched: bool, key: Key, leaves: dict[Key, Any]) -> None:
    """Add each leaf of `data` to `leaves`. Python values stay as they are."""
    members = _members(data, batched)
    if members is None:
        leaves[key] = _leaf(data)
        return
    for name, child in members:
        if type(child) is Tensor:
            leaves[(*key, str(name))] = to_leaf(child)
        else:
            flatten(child, batched, (*key, str(name)), leaves)


def steps_to_tensordict(steps: Mapping[Key, Array]) -> TensorDict:
    """Wrap steps in a TensorDict. Read-only arrays are copied, as torch cannot share them."""
    steps = {key: rows if rows.flags.writeable else rows.copy() for key, rows in steps.items()}
    tree = Tree.of_steps({key: rows.dtype for key, rows in steps.items()})
    return tree.build(steps, (len(next(iter(steps.values()))),))


def object_array(items: Iterable[Any]) -> Array:
    """Return an array with one cell for each item, even if the items are sequences."""
    return np.fromiter(items, object)


def copy_objects(cells: Array) -> Array:
    """Copy an array of objects deeply, so that no write or sample shares a stored one."""
    return object_array(map(copy_item, cells.ravel())).reshape(cells.shape)


def copy_item(item: Any) -> Any:
    """Copy an object. Unlike `deepcopy`, this leaves out the rest of the tensor behind a view."""
    kind = type(item)
    if kind in _IMMUTABLE:
        return item
    if isinstance(item, Tensor) or is_tensor_collection(item):
        return item.detach().clone()
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.copy()
    if kind is dict:
        return {name: copy_item(member) for name, member in item.items()}
    if kind in (list, tuple):
        return kind(map(copy_item, item))
    try:
        return copy.deepcopy(item)
    except TypeError:
        return item  # An open file or a lock cannot be copied, so it is shared.


def map_tensors(data: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested data with `function` applied to each tensor and TensorDict in it."""
    if isinstance(data, Tensor) or is_tensor_collection(data):
        return function(data)
    if isinstance(data, dict):
        mapped = copy.copy(data)
        mapped.update({name: map_tensors(member, function) for name, member in data.items()})
        return mapped
    is_named_tuple = isinstance(data, tuple) and hasattr(data, "_fields")
    if not (is_named_tuple or type(data) in (list, tuple, deque)):
        return data
    members = [map_tensors(member, function) for member in data]
    if type(data) is deque:
        return deque(members, data.maxlen)
    return type(data)(*members) if is_named_tuple else type(data)(members)


def _members(data: Any, batched: bool) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's pairs of name and member, or None for a leaf."""
    if type(data) is TensorDict:
        return entries(data).items()
    if isinstance(data, dict):
        return data.items()
    if isinstance(data, np.ndarray | Tensor | str | float | int) or is_non_tensor(data):
        return None
    if is_tensor_collection(data):
        source = as_mapping(data)
        return [(name, source.get(name)) for name in source.keys()]  # noqa: SIM118
    if isinstance(data, Mapping):
        return data.items()
    if isinstance(data, tuple) or (isinstance(data, list) and not (batched and _is_column(data))):
        return list(enumerate(data))
    return None


def _is_column(elements: list[Any]) -> bool:
    """Return whether a list in a batch holds one value for each row, and no further batches."""
    return bool(elements) and not any(
        isinstance(element, np.ndarray | Tensor | Mapping | list | tuple)
        or is_tensor_collection(element)
        for element in elements
    )


def _leaf_kind(data: Any, batched: bool) -> str:
    if isinstance(data, Tensor):
        return "tensor"
    if isinstance(data, np.ndarray | np.generic):
        return "object" if data.dtype.kind in "OUST" else "array"
    elements = data if batched and isinstance(data, list) else [data]
    return "number" if all(map(_is_number, elements)) else "object"


def _is_number(value: Any) -> bool:
    """Return whether NumPy holds this as a number. Integers beyond 64 bits become objects."""
    return -(2**63) <= value < 2**64 if type(value) is int else type(value) in NUMBERS


def _leaf(data: Any) -> Leaf | Any:
    if isinstance(data, Tensor):
        return to_leaf(data)
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data, object if data.dtype.kind in "UST" else None)
    if isinstance(data, NonTensorData | NonTensorStack):
        cells = [data.tolist() if data.batch_size else data.data]
        for _ in data.batch_size:
            cells = [cell for nested in cells for cell in nested]
        return object_array(cells).reshape(data.batch_size)
    return data


def _non_tensor(cells: Array) -> Any:
    """Wrap an array of objects in the form that a TensorDict holds them in."""
    if cells.ndim == 0:
        return NonTensorData(cells.item())
    if len(cells) == 0:
        return NonTensorData(None, batch_size=cells.shape)
    if cells.ndim == 1:
        return NonTensorStack(*cells)
    return NonTensorStack(*map(_non_tensor, cells))
