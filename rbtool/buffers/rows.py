"""Rows: the user's data as one column for each field, which is the form that storages take.

The sections of this file turn data into `Rows`, check those against a storage's fields, reduce a
field to one number for each row, and convert between columns and separate items.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.buffers.tensors import Leaf, device_of, leaf_dtype, to_host, to_tensor
from rbtool.buffers.trees import NUMBERS, Tree, describe, flatten, object_array
from rbtool.containers import child, find, is_tensor_collection
from rbtool.data.damage import MalformedError, expect
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    END_KEYS,
    EPISODE_ID_KEYS,
    Array,
    Key,
    Layout,
    Steps,
    count_rows,
    dotted,
)
from rbtool.data.values import BFLOAT16, dtype_name
from rbtool.errors import InputError
from rbtool.transforms.batch import COLLECTOR_MASK

Reduction: TypeAlias = Literal["max", "min", "mean", "median", "sum"]

SAMPLE_KEYS: list[Key] = [("index",), ("write_id",), ("priority_weight",)]
"""The fields that sampling adds. Rows that have an "index" were once a sample."""
_PLAIN = (*NUMBERS, str, np.generic)


@dataclass(slots=True)
class Rows:
    """Items on their way into a storage. The columns may still share the caller's memory."""

    columns: dict[Key, Any]
    count: int
    tree: Any = None
    """The items' structure. It is set only for a storage's first write."""
    unstored: dict[Key, Any] = field(default_factory=dict)
    """Fields that parts may read but the storage has no column for."""
    needs_ids: bool = False
    """Whether they are from several environments, with no end flag between one and the next."""
    assigned_to: Any = None
    """The slots that the user assigns to, as in `buffer[slots] = rows`. None for new rows."""

    def layout(self) -> Layout:
        return layout_of(self.columns)

    def take(self, index: Any) -> "Rows":
        """Return the rows that a NumPy index picks."""
        columns = {key: rows[index] for key, rows in self.columns.items()}
        unstored = {key: rows[index] for key, rows in self.unstored.items()}
        return Rows(columns, count_rows(columns), self.tree, unstored, self.needs_ids)


def layout_of(columns: Mapping[Key, Any]) -> Layout:
    return {key: (leaf_dtype(rows), (*rows.shape[1:],)) for key, rows in columns.items()}


def plain_as_list(batch: Any) -> Any:
    """Return a range, a set or a tuple of plain values as a list, and any other batch as it is."""
    is_plain = type(batch) is tuple and all(isinstance(item, _PLAIN) for item in batch)
    return list(batch) if is_plain or isinstance(batch, range | set) else batch


def encode_rows(data: Any, batched: bool, known: Layout | None) -> Rows:
    """Turn an item, a batch or a list of items into rows.

    Args:
        known: The storage's layout. It is None at the first write, whose structure is then noted.
    """
    if batched and isinstance(data, list):
        rows, example, batched = stacked_rows(data, known or {}), data[0], False
    elif batched:
        example = unfold_time(data)
        rows = batch_rows(example, known or {})
        rows.needs_ids = example is not data and hides_cuts(data)
    else:
        rows, example = _item_rows(data, known or {}), data
    if known is None:
        rows.tree = describe(example, batched)
    return rows


# From the user's data to columns


def _item_rows(item: Any, known: Layout) -> Rows:
    leaves: dict[Key, Any] = {}
    flatten(item, False, (), leaves)
    if not leaves:
        raise InputError("The item has no fields, so there is nothing to write.")
    for key, leaf in leaves.items():
        is_leaf = type(leaf) is np.ndarray or isinstance(leaf, Tensor)
        leaves[key] = leaf[None] if is_leaf else _column([leaf], known.get(key))
    return Rows(leaves, 1)


def batch_rows(batch: Any, known: Layout) -> Rows:
    """Return the rows along a batch's first dimension."""
    if is_tensor_collection(batch) and not batch.batch_size:
        raise InputError(
            "extend needs a batch dimension, and this TensorDict has none. "
            "Set its batch_size, or write it as one item with add."
        )
    leaves: dict[Key, Any] = {}
    flatten(batch, True, (), leaves)
    counts: dict[Key, int] = {}
    for key, leaf in leaves.items():
        if isinstance(leaf, list):
            leaf = leaves[key] = _column(leaf, known.get(key))
        if isinstance(leaf, (np.ndarray, Tensor)) and leaf.ndim:
            counts[key] = leaf.shape[0]
        elif not (leaf is None or isinstance(leaf, str)) or len(leaves) == 1:
            raise InputError(
                f"{_field_name(key)} has no batch dimension. extend takes one row per item along "
                "the first dimension, or a list of items; write a single item with add."
            )
    first, count = next(iter(counts.items()), ((), 0))
    for key, leaf in leaves.items():
        if key not in counts:
            leaves[key] = np.full(count, leaf, object)
        elif counts[key] != count:
            raise InputError(
                f"{_field_name(key)} has {counts[key]} rows, and {_field_name(first)} has {count}. "
                "Give every field one row per item, or write a single item with add."
            )
    require_rows(count)
    return Rows(leaves, count)


def stacked_rows(items: list[Any], known: Layout) -> Rows:
    """Return a list of items as rows. The items must be alike."""
    require_rows(len(items))
    if all(type(item) in NUMBERS for item in items):
        return Rows({(): _column(items, known.get(()))}, len(items))
    rows = [_item_rows(items[0], known)]
    layout = rows[0].layout()
    for position, item in enumerate(items[1:], 1):
        rows.append(_item_rows(item, layout))
        if difference := describe_difference(rows[-1].layout(), layout, "element 0"):
            raise InputError(
                f"Element {position} of the list cannot be stacked: {difference}. Make the "
                "elements alike, use a ListStorage, or pass a tuple if they are fields of a batch."
            )
    return Rows(
        {key: _join_leaves([row.columns[key] for row in rows]) for key in layout}, len(rows)
    )


def unfold_time(batch: Any) -> Any:
    """Flatten a batch whose last dimension is named "time", and drop its padding."""
    if not (is_tensor_collection(batch) and batch.batch_size and batch.names[-1] == "time"):
        return batch
    steps = batch.reshape(-1) if batch.ndim > 1 else batch
    for key in _padding_keys(batch):
        steps = steps.exclude(key)[steps.get(key).reshape(-1)]
    return steps


def hides_cuts(batch: Any) -> bool:
    """Return whether flattening would run one environment's episode into another's unmarked."""
    if batch.numel() == batch.shape[-1] or any(find(batch, k) is not None for k in EPISODE_ID_KEYS):
        return False
    ends = torch.zeros(batch.shape, dtype=torch.bool)
    for key in END_KEYS:
        if (flags := find(batch, key)) is not None:
            ends |= flags.reshape(*batch.shape, -1).bool().all(-1).cpu()
    last = torch.full((*batch.shape[:-1], 1), batch.shape[-1] - 1)
    for key in _padding_keys(batch):
        last = (batch.get(key).reshape(batch.shape).sum(-1, keepdim=True).cpu() - 1).clamp_min(0)
    return not ends.gather(-1, last).all()


def _padding_keys(batch: Any) -> list[Key]:
    """Return the keys of a collector's or a slice sample's mask, but not the user's own "mask"."""
    keys: list[Key] = [] if find(batch, COLLECTOR_MASK) is None else [COLLECTOR_MASK]
    mask = child(batch, "mask")
    is_sample = isinstance(mask, Tensor) and child(batch, "index") is not None
    if is_sample and mask.dtype == torch.bool and mask.shape == batch.shape:
        keys.append(("mask",))
    return keys


def _column(cells: list[Any], known: tuple[np.dtype[Any], tuple[int, ...]] | None) -> Leaf:
    """Return Python values as a column. Numbers take the field's dtype if nothing is lost."""
    if (known and known[0].hasobject) or not all(type(cell) in NUMBERS for cell in cells):
        return object_array(cells)
    column = np.array(cells)
    if known is None or known[0] == BFLOAT16:
        return column
    with np.errstate(all="ignore"):
        cast = column.astype(known[0]) if column.dtype.kind != "c" else column
    return cast if known[0].kind == "f" or (cast == column).all() else column


def _join_leaves(leaves: list[Any]) -> Leaf:
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    if device is None:
        return np.concatenate(leaves)
    return torch.cat([to_tensor(leaf).to(device) for leaf in leaves])


def require_rows(count: int) -> None:
    if not count:
        raise InputError("The batch is empty. Write at least one item, or skip the call.")


def _field_name(key: Key) -> str:
    return f"'{dotted(key)}'" if key else "the data"


# Checking rows against a storage's fields


def describe_difference(new: Layout, known: Layout, owner: str) -> str | None:
    """Return the first difference from the `known` layout in words, or None if there is none."""
    for key, (dtype, shape) in known.items():
        if key not in new:
            return f"it lacks {_field_name(key)}, which {owner} has"
        if new[key][1] != shape:
            return f"{_field_name(key)} has shape {list(new[key][1])}, and {list(shape)} in {owner}"
        if new[key][0] != dtype:
            found, wanted = dtype_name(new[key][0]), dtype_name(dtype)
            return f"{_field_name(key)} has dtype {found}, and {wanted} in {owner}"
    extra = next((key for key in new if key not in known), None)
    return None if extra is None else f"it has {_field_name(extra)}, which {owner} lacks"


def matches(columns: Mapping[Key, Any], known: Layout) -> bool:
    """Return quickly whether the columns have the known layout, as those of most writes do."""
    for key, rows in columns.items():
        if known.get(key) != (rows.dtype, rows.shape[1:]):
            return False
    return len(columns) == len(known)


def reconcile(rows: Rows, known: Layout, optional: Mapping[Key, float]) -> None:
    """Allow for the fields that a write may add or omit, and refuse any other difference."""
    # Writing a sample back must not count as a change of fields.
    for key in (*(SAMPLE_KEYS if ("index",) in rows.columns else ()), *optional):
        if key in rows.columns and key not in known:
            rows.unstored[key] = rows.columns.pop(key)
        elif key in optional and key in known and key not in rows.columns:
            dtype, shape = known[key]
            rows.columns[key] = np.full((rows.count, *shape), optional[key], dtype)
    if difference := describe_difference(rows.layout(), known, "the buffer"):
        raise InputError(
            f"The write was refused: {difference}. Make it like the first write, or use a "
            "ListStorage for items that differ."
        )


# One number for each row, as a priority or a rank


def reduce_rows(values: Array, reduction: Reduction, absent: float = np.nan) -> Array:
    """Reduce each row's values to one float.

    A list storage's field may be an array of objects. Its cells are arrays of any shape, or None
    where the item lacks the field, which counts as `absent`.
    """
    if values.dtype.hasobject:
        cells = (np.asarray(absent if cell is None else cell)[None] for cell in values)
        return np.concatenate([reduce_rows(_numeric(cell), reduction) for cell in cells])
    values = as_numbers(values).astype(np.float64)
    if values.size == len(values):
        return values.reshape(-1)
    return getattr(np, reduction)(values.reshape(len(values), -1), axis=1)


def _numeric(cell: Array) -> Array:
    if cell.dtype.kind in "OUS":
        raise InputError(f"A rank or priority must be a number, not {cell[0]!r}.")
    return cell


# Separate items, as a list storage holds them


@dataclass(frozen=True)
class ItemForm:
    """What a list's items have in common, which decides how they are saved."""

    tree: Tree | None
    """Their common structure. If they have none, each item is saved as one cell, with its own."""
    layout: Layout
    """The fields that are alike in all items. Any other is saved with one array to a cell."""
    regular: bool = True
    """Whether all fields are alike, so that the saved columns fit any storage."""

    @classmethod
    def of(cls, item: Any) -> Self:
        tree = describe(item, batched=False)
        try:
            return cls(tree, _item_rows(item, {}).layout())
        except (InputError, TypeError):  # It has no fields, or a tensor that NumPy cannot hold.
            return cls(None, {}, False)

    def merged(self, other: "ItemForm") -> "ItemForm":
        """Return the form that fits both these items and the other's."""
        if self.tree is None or other == self:
            return self
        if other.tree is None or not _alike(self.tree, other.tree):
            return ItemForm(None, {}, False)
        shared = {
            key: field for key, field in self.layout.items() if other.layout.get(key) == field
        }
        if any(dtype.hasobject for key, (dtype, _) in self.layout.items() if key not in shared):
            return ItemForm(None, {}, False)
        return self if shared == self.layout else ItemForm(self.tree, shared, False)

    def to_columns(self, items: Iterable[Any]) -> Steps:
        if self.tree is None:
            return {(): object_array(map(_item_to_cell, items))}
        flat = [_host_leaves(item) for item in items]
        return {
            key: (np.stack if key in self.layout else object_array)([one[key] for one in flat])
            for key in flat[0]
        }


def items_from_columns(
    tree: Tree | None, columns: Mapping[Key, Any], types: Iterable[type] = ()
) -> list[Any]:
    """Return the rows of saved columns as separate items. This undoes `ItemForm.to_columns`."""
    arrays = {key: np.array(column[:]) for key, column in columns.items()}
    if tree is None:
        if set(arrays) != {()}:
            raise MalformedError("it lacks the items' structure")
        return [_item_from_cell(cell, types) for cell in arrays[()]]
    # In a column of objects, a field that is no object itself has one array to a cell.
    kinds = {key: getattr(tree.find(key), "kind", "object") for key in arrays}
    ragged = {
        key for key, rows in arrays.items() if rows.dtype.hasobject and kinds[key] != "object"
    }
    items = (
        {k: rows[row] if k in ragged else rows[row, ...] for k, rows in arrays.items()}
        for row in range(count_rows(arrays))
    )
    if ragged:
        return [_checked_item(tree, leaves) for leaves in items]
    tree.expect_fields(arrays, batch_dims=1)
    return [tree.build(leaves, ()) for leaves in items]


def stack_items(items: list[Any], shape: tuple[int, ...]) -> Any:
    """Return items as one batch of this shape, or as a list if they cannot be stacked."""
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
    """Join batches of one kind along their first dimension."""
    first = batches[0]
    if isinstance(first, list) and not all(isinstance(one, Tensor | np.ndarray) for one in first):
        return [item for batch in batches for item in batch]
    if is_tensor_collection(first):
        return torch.cat(list(batches))
    rows = [batch_rows(batch, {}).columns for batch in batches]
    leaves = {key: _join_leaves([one[key] for one in rows]) for key in rows[0]}
    count = len(next(iter(leaves.values()), ()))
    return describe(first, batched=True).build(leaves, (count,), device_of(leaves))


def _nested(items: list[Any], shape: tuple[int, ...], join: Any) -> Any:
    if len(shape) > 1:
        size = len(items) // shape[0]
        items = [_nested(items[n : n + size], shape[1:], join) for n in range(0, len(items), size)]
    return join(items)


def _alike(first: Tree, second: Tree) -> bool:
    """Return whether two trees are the same but for the order of their keys."""
    if (first.kind, first.shape, first.cls) != (second.kind, second.shape, second.cls):
        return False
    ours, theirs = dict(first.children), dict(second.children)
    return ours.keys() == theirs.keys() and all(_alike(ours[name], theirs[name]) for name in ours)


def _host_leaves(item: Any) -> dict[Key, Array]:
    return {key: to_host(rows)[0, ...] for key, rows in _item_rows(item, {}).columns.items()}


class _ItemCell(TypedDict):
    tree: dict[str, Any]
    leaves: dict[Any, Any]


def _item_to_cell(item: Any) -> dict[str, Any]:
    leaves: dict[Key, Any] = {}
    flatten(item, False, (), leaves)
    return {"tree": describe(item, False).to_json(), "leaves": _host_leaves(item) if leaves else {}}


def _item_from_cell(cell: Mapping[str, Any], types: Iterable[type]) -> Any:
    expect(cell, _ItemCell, "an item")
    return _checked_item(Tree.from_json(cell["tree"], types), cell["leaves"])


def _checked_item(tree: Tree, leaves: Mapping[Key, Any]) -> Any:
    """Build an item from saved cells, which a damaged file could fill with anything."""
    expect(list(leaves.values()), list[np.ndarray], "an item's fields")
    tree.expect_fields(leaves, batch_dims=0)
    return tree.build(leaves, ())
