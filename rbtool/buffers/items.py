"""Between separate items and columns, for list storages and their saves."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from typing_extensions import TypedDict

from rbtool.buffers.leaves import to_host
from rbtool.buffers.rows import Layout, batch_rows, item_rows, join_leaves, stacked_rows
from rbtool.buffers.trees import (
    Tree,
    describe,
    device_of,
    flatten,
    is_tensor_collection,
    object_array,
)
from rbtool.data.damage import MalformedError, expect
from rbtool.data.steps import Array, Key, Steps
from rbtool.errors import InputError


class _PackedItem(TypedDict):
    tree: dict[str, Any]
    leaves: dict[Any, Any]


@dataclass(frozen=True)
class Form:
    """What a list's items have in common, which decides how they are saved."""

    tree: Tree | None
    """None where they differ in structure. Each item is then one cell, with its own tree."""
    layout: Layout
    """Of the fields that are alike in all. Any other is a column of arrays."""
    regular: bool = True

    @classmethod
    def of(cls, item: Any) -> Self:
        tree = describe(item, batched=False)
        try:
            return cls(tree, item_rows(item, {}).layout())
        except (InputError, TypeError):  # It has no fields, or a tensor that NumPy cannot hold.
            return cls(None, {}, False)

    def merged(self, other: "Form") -> "Form":
        if self.tree is None or other == self:
            return self
        if other.tree is None or not _alike(self.tree, other.tree):
            return Form(None, {}, False)
        shared = {
            key: field for key, field in self.layout.items() if other.layout.get(key) == field
        }
        if any(dtype.hasobject for key, (dtype, _) in self.layout.items() if key not in shared):
            return Form(None, {}, False)
        return self if shared == self.layout else Form(self.tree, shared, False)

    def to_columns(self, items: Iterable[Any]) -> Steps:
        if self.tree is None:
            return {(): object_array(map(_pack, items))}
        flat = [_host_leaves(item) for item in items]
        return {
            key: (np.stack if key in self.layout else object_array)([one[key] for one in flat])
            for key in flat[0]
        }


def items_from_columns(
    tree: Tree | None, columns: Mapping[Key, Any], types: Iterable[type] = ()
) -> list[Any]:
    """The reverse of `Form.to_columns`, and of a contiguous storage's columns too."""
    arrays = {key: np.array(column[:]) for key, column in columns.items()}
    if tree is None:
        if set(arrays) != {()}:
            raise MalformedError("it lacks the items' structure")
        return [_unpack(cell, types) for cell in arrays[()]]
    # In a column of objects, a field that is no object itself has one array to a cell.
    kinds = {key: getattr(tree.find(key), "kind", "object") for key in arrays}
    ragged = {
        key for key, rows in arrays.items() if rows.dtype.hasobject and kinds[key] != "object"
    }
    items = (
        {k: rows[row] if k in ragged else rows[row, ...] for k, rows in arrays.items()}
        for row in range(len(next(iter(arrays.values()))))
    )
    if ragged:
        return [_checked_item(tree, leaves) for leaves in items]
    tree.expect_fields(arrays, batch_dims=1)
    return [tree.build(leaves, ()) for leaves in items]


def stack_items(items: list[Any], shape: tuple[int, ...]) -> Any:
    """Items as one batch of this shape where they can be stacked, and else as a list."""
    try:
        tree, rows = describe(items[0], batched=False), stacked_rows(items, {})
    except (InputError, TypeError, IndexError):
        tensordicts = items and all(isinstance(item, TensorDictBase) for item in items)
        if tensordicts and len({item.batch_size for item in items}) == 1:
            return _nested(items, shape, lazy_stack)
        return _nested(items, shape, list)
    leaves = {key: leaf.reshape(*shape, *leaf.shape[1:]) for key, leaf in rows.columns.items()}
    return tree.build(leaves, shape, device_of(leaves))


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Batches of any one kind, joined along their first dimension."""
    first = batches[0]
    if isinstance(first, list) and not all(map(_is_batch, first)):
        return [item for batch in batches for item in batch]
    if is_tensor_collection(first):
        return torch.cat(list(batches))
    rows = [batch_rows(batch, {}).columns for batch in batches]
    leaves = {key: join_leaves([one[key] for one in rows]) for key in rows[0]}
    return describe(first, batched=True).build(
        leaves, (len(next(iter(leaves.values()))),), device_of(leaves)
    )


def _is_batch(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _nested(items: list[Any], shape: tuple[int, ...], join: Any) -> Any:
    if len(shape) > 1:
        size = len(items) // shape[0]
        items = [_nested(items[n : n + size], shape[1:], join) for n in range(0, len(items), size)]
    return join(items)


def _alike(first: Tree, second: Tree) -> bool:
    """Whether two trees are the same but for the order of their keys."""
    if (first.kind, first.shape, first.cls) != (second.kind, second.shape, second.cls):
        return False
    ours, theirs = dict(first.children), dict(second.children)
    return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)


def _host_leaves(item: Any) -> dict[Key, Array]:
    return {key: to_host(rows)[0, ...] for key, rows in item_rows(item, {}).columns.items()}


def _pack(item: Any) -> dict[str, Any]:
    leaves: dict[Key, Any] = {}
    flatten(item, False, (), leaves)
    return {"tree": describe(item, False).to_json(), "leaves": _host_leaves(item) if leaves else {}}


def _unpack(cell: Mapping[str, Any], types: Iterable[type]) -> Any:
    expect(cell, _PackedItem, "an item")
    return _checked_item(Tree.from_json(cell["tree"], types), cell["leaves"])


def _checked_item(tree: Tree, leaves: Mapping[Key, Any]) -> Any:
    """For leaves that come from cells, which could hold anything."""
    expect(list(leaves.values()), list[np.ndarray], "an item's fields")
    tree.expect_fields(leaves, batch_dims=0)
    return tree.build(leaves, ())
