"""Turning what a user writes into columns, and checking those against a storage's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.leaves import Leaf, leaf_dtype, to_tensor
from rbtool.buffers.trees import NUMBERS, describe, flatten, is_tensor_collection, object_array
from rbtool.data.steps import END_KEYS, EPISODE_ID_KEYS, Key, count_rows, dotted
from rbtool.data.values import BFLOAT16, dtype_name
from rbtool.errors import InputError
from rbtool.transforms.batch import COLLECTOR_MASK, child, find

Layout: TypeAlias = dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]
"""Each field's dtype, and its shape in one row."""

SAMPLE_KEYS: list[Key] = [("index",), ("write_id",), ("priority_weight",)]
"""What a sample says of where its rows came from. Rows with an "index" were once a sample."""


@dataclass(slots=True)
class Rows:
    """Items on their way into a storage. The columns may still share the caller's memory."""

    columns: dict[Key, Any]
    count: int
    tree: Any = None
    """The items' structure, on a storage's first write."""
    unstored: dict[Key, Any] = field(default_factory=dict)
    """Fields that parts may read but the storage has no column for."""
    needs_ids: bool = False
    """Whether they are from several environments, with no end flag between one and the next."""
    assigned_to: Any = None
    """The slots, where the user is assigning to rows and no writer is placing new ones."""

    def layout(self) -> Layout:
        return layout_of(self.columns)

    def take(self, index: Any) -> "Rows":
        columns = {key: rows[index] for key, rows in self.columns.items()}
        unstored = {key: rows[index] for key, rows in self.unstored.items()}
        return Rows(columns, count_rows(columns), self.tree, unstored, self.needs_ids)


def layout_of(columns: Mapping[Key, Any]) -> Layout:
    return {key: (leaf_dtype(rows), (*rows.shape[1:],)) for key, rows in columns.items()}


def encode_rows(data: Any, batched: bool, known: Layout | None) -> Rows:
    """An item, a batch or a list of items as rows. With no layout known, their tree is noted."""
    if batched and isinstance(data, list):
        rows, example, batched = stacked_rows(data, known or {}), data[0], False
    else:
        example = unfold_time(data) if batched else data
        rows = (batch_rows if batched else item_rows)(example, known or {})
        rows.needs_ids = example is not data and hides_cuts(data)
    if known is None:
        rows.tree = describe(example, batched)
    return rows


def item_rows(item: Any, known: Layout) -> Rows:
    leaves: dict[Key, Any] = {}
    flatten(item, False, (), leaves)
    if not leaves:
        raise InputError("The item has no fields, so there is nothing to write.")
    for key, leaf in leaves.items():
        is_leaf = type(leaf) is np.ndarray or isinstance(leaf, Tensor)
        leaves[key] = leaf[None] if is_leaf else _column([leaf], known.get(key))
    return Rows(leaves, 1)


def batch_rows(batch: Any, known: Layout) -> Rows:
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
        if isinstance(leaf, np.ndarray | Tensor) and leaf.ndim:
            counts[key] = leaf.shape[0]
        elif not (leaf is None or isinstance(leaf, str)) or len(leaves) == 1:
            raise InputError(
                f"{field_name(key)} has no batch dimension. extend takes one row per item along "
                "the first dimension, or a list of items; write a single item with add."
            )
    first, count = next(iter(counts.items()), ((), 0))
    for key, leaf in leaves.items():
        if key not in counts:
            leaves[key] = np.full(count, leaf, object)
        elif counts[key] != count:
            raise InputError(
                f"{field_name(key)} has {counts[key]} rows, and {field_name(first)} has {count}. "
                "Give every field one row per item, or write a single item with add."
            )
    require_rows(count)
    return Rows(leaves, count)


def stacked_rows(items: list[Any], known: Layout) -> Rows:
    require_rows(len(items))
    if all(type(item) in NUMBERS for item in items):
        return Rows({(): _column(items, known.get(()))}, len(items))
    rows = [item_rows(items[0], known)]
    layout = rows[0].layout()
    for position, item in enumerate(items[1:], 1):
        rows.append(item_rows(item, layout))
        if difference := describe_difference(rows[-1].layout(), layout, "element 0"):
            raise InputError(
                f"Element {position} of the list cannot be stacked: {difference}. Make the "
                "elements alike, use a ListStorage, or pass a tuple if they are fields of a batch."
            )
    return Rows({key: join_leaves([row.columns[key] for row in rows]) for key in layout}, len(rows))


def unfold_time(batch: Any) -> Any:
    """A collector's batch, whose last dimension is "time", as flat steps without padding."""
    if not (is_tensor_collection(batch) and batch.batch_size and batch.names[-1] == "time"):
        return batch
    steps = batch.reshape(-1) if batch.ndim > 1 else batch
    for key in _padding_keys(batch):
        steps = steps.exclude(key)[steps.get(key).reshape(-1)]
    return steps


def hides_cuts(batch: Any) -> bool:
    """Whether unfolding this batch puts an environment's unfinished episode before another's."""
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
    """A collector's mask, and a slice sample's. Any other "mask" is the user's own field."""
    keys: list[Key] = [] if find(batch, COLLECTOR_MASK) is None else [COLLECTOR_MASK]
    mask = child(batch, "mask")
    is_sample = isinstance(mask, Tensor) and child(batch, "index") is not None
    if is_sample and mask.dtype == torch.bool and mask.shape == batch.shape:
        keys.append(("mask",))
    return keys


def describe_difference(new: Layout, known: Layout, owner: str) -> str | None:
    for key, (dtype, shape) in known.items():
        if key not in new:
            return f"it lacks {field_name(key)}, which {owner} has"
        if new[key][1] != shape:
            return f"{field_name(key)} has shape {list(new[key][1])}, and {list(shape)} in {owner}"
        if new[key][0] != dtype:
            found, wanted = dtype_name(new[key][0]), dtype_name(dtype)
            return f"{field_name(key)} has dtype {found}, and {wanted} in {owner}"
    extra = next((key for key in new if key not in known), None)
    return None if extra is None else f"it has {field_name(extra)}, which {owner} lacks"


def matches(columns: Mapping[Key, Any], known: Layout) -> bool:
    """A quick yes for the usual write. A no leaves it to `describe_difference`."""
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


def field_name(key: Key) -> str:
    return f"'{dotted(key)}'" if key else "the data"


def require_rows(count: int) -> None:
    if not count:
        raise InputError("The batch is empty. Write at least one item, or skip the call.")


def _column(cells: list[Any], known: tuple[np.dtype[Any], tuple[int, ...]] | None) -> Leaf:
    """Python values as a column. Numbers have no dtype of their own, so they take the field's."""
    if (known and known[0].hasobject) or not all(type(cell) in NUMBERS for cell in cells):
        return object_array(cells)
    column = np.array(cells)
    if known is None or known[0] == BFLOAT16:
        return column
    with np.errstate(all="ignore"):
        cast = column.astype(known[0]) if column.dtype.kind != "c" else column
    return cast if known[0].kind == "f" or (cast == column).all() else column


def join_leaves(leaves: list[Any]) -> Leaf:
    device = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
    if device is None:
        return np.concatenate(leaves)
    return torch.cat([to_tensor(leaf).to(device) for leaf in leaves])
