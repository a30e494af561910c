"""The storage for any Python objects. Its one column, under the empty key, holds whole items."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict.utils import is_non_tensor

from rbtool.buffers.rows import (
    ItemForm,
    Rows,
    batch_rows,
    hides_cuts,
    require_rows,
    stack_items,
    stacked_rows,
    unfold_time,
)
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.columns import row_bytes
from rbtool.buffers.tensors import Leaf, device_of, to_host
from rbtool.buffers.trees import Tree, describe, map_tensors, object_array
from rbtool.containers import find, is_tensor_collection
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.limits import require_memory
from rbtool.data.steps import Array, Key, Layout, Steps, count_rows

_ITEMS = Tree("object")


class ListStorage(Storage):
    """Holds any objects, of any shapes. A buffer stacks its samples where it can.

    Args:
        max_size: The most items it holds. With None it grows without limit.
        device: Where the items' tensors are kept. "auto" leaves each where it is.
    """

    holds_items = True

    def __init__(self, max_size: int | None = None, *, device: str | torch.device = "auto") -> None:
        super().__init__(max_size, device=device)
        self._item_device = self.device
        self._form: ItemForm | None = None
        self._form_covers = (-1, 0)  # The ring's revision, and how many rows had been appended.

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Leaf]:
        require_memory(8 * capacity, "Lower max_size, or leave it out.")
        return {(): np.empty(capacity, object)}

    def encode(self, data: Any, *, batched: bool) -> Rows:
        given = data
        if not batched:
            items = [data]
        elif isinstance(data, list):
            items = data
        else:
            data = unfold_time(data)
            columns = batch_rows(data, {}).columns  # This refuses data that is not a batch.
            items = data.unbind(0) if is_tensor_collection(data) else _unbind(data, columns)
        require_rows(len(items))
        rows = Rows({(): object_array(map(self._on_device, items))}, len(items), _ITEMS)
        rows.needs_ids = data is not given and hides_cuts(given)
        return rows

    def collate(self, rows: Any, shape: tuple[int, ...]) -> Any:
        for _ in shape[1:]:
            rows = [item for nested in rows for item in nested]
        return stack_items(rows, shape) if shape else rows

    def leaves(self, slots: Array) -> tuple[Tree, dict[Key, Leaf]]:
        items = self.columns.take((), slots.reshape(-1)).tolist()
        columns = stacked_rows(items, {}).columns
        shaped = {key: rows.reshape(*slots.shape, *rows.shape[1:]) for key, rows in columns.items()}
        return describe(items[0], batched=False), shaped

    def take(self, key: Key, slots: Array) -> Leaf:
        values = [find(item, key) for item in self._items[slots.reshape(-1)]]
        if not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
            return self.leaves(slots)[1][key]  # Other values take their dtype from the whole item.
        rows: Leaf = stacked_rows(values, {}).columns[()]
        return rows.reshape(*slots.shape, *rows.shape[1:])

    def field(self, key: Key, slots: Array) -> Array | None:
        return _field(self._items[slots], key) if len(self) else None

    def field_of(self, rows: Rows, key: Key) -> Array | None:
        return _field(rows.columns[()], key)

    def row_bytes(self) -> int:
        return row_bytes(ItemForm.of(self.get(0)).layout) if len(self) else 0

    def chunks(self, start: int = 0) -> Iterator[Steps]:
        form, size = self._current_form(), rows_per_chunk(self.row_bytes())
        if form is None:
            return
        for first in range(start, len(self), size):
            yield form.to_columns(self._items[self.ring.slots_by_age(first, first + size)])

    def state(self) -> dict[str, Any]:
        form = self._current_form()
        tree = form and form.tree and form.tree.to_json()
        return super().state() | {"tree": tree, "regular": form is None or form.regular}

    def borrow(self, tree: Tree, arrays: Mapping[Key, Any], *arguments: Any) -> None:
        super().borrow(tree, {(): object_array(map(self._on_device, arrays[()]))}, *arguments)
        self._make_writable()

    @property
    def _items(self) -> Array:
        return self.columns.arrays[()]

    def _current_form(self) -> ItemForm | None:
        """Return what the items have in common, looking only at those that are new."""
        ring = self.ring
        revision, appended = self._form_covers
        earlier = self._form if revision == ring.revision else None
        form, unseen = earlier, ring.length if earlier is None else ring.appended - appended
        for slot in ring.slots_by_age(max(0, ring.length - unseen)):
            own = ItemForm.of(self._items[slot])
            form = own if form is None else form.merged(own)
        if earlier is not None and form != earlier:
            ring.revision += 1  # Saved columns of the earlier form cannot be added to.
        self._form, self._form_covers = form, (ring.revision, ring.appended)
        return form

    def _on_device(self, item: Any) -> Any:
        device = self._item_device
        return item if device is None else map_tensors(item, lambda tensors: tensors.to(device))


def _unbind(batch: Any, columns: dict[Key, Any]) -> list[Any]:
    """Split a batch into its items."""
    tree, device = describe(batch, batched=True), device_of(columns)
    rows = range(count_rows(columns))
    return [tree.build({k: c[n, ...] for k, c in columns.items()}, (), device) for n in rows]


def _field(items: Array, key: Key) -> Array | None:
    """Return one field of some items, stacked if it can be, or None if no item has it.

    If it cannot be stacked, the result holds objects, with None for each item that lacks it.
    """
    values = [_lookup(item, key) for item in items]
    if all(value is None for value in values):
        return None
    alike = all(isinstance(v, np.ndarray) and v.shape == np.shape(values[0]) for v in values)
    return np.stack(values) if alike else object_array(values)


def _lookup(item: Any, key: Key) -> Any:
    item = find(item, key, attributes=True)
    item = item.data if is_non_tensor(item) else item
    return item if item is None or isinstance(item, str) else to_host(item)
