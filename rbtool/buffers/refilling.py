"""Putting saved rows into a storage, which need not be of the kind or size that held them."""

import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rbtool.buffers.items import items_from_columns
from rbtool.buffers.leaves import to_host
from rbtool.buffers.rows import encode_rows
from rbtool.buffers.trees import Tree, object_array
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key

if TYPE_CHECKING:
    from rbtool.buffers.snapshots import Parts, Snapshot
    from rbtool.buffers.storages.base import Storage


def type_name(part: Any) -> str:
    """A built-in part's public name, and any other's full name."""
    return lineage(part)[0]


def lineage(part: Any) -> list[str]:
    """The names of a part's classes, from its own to the nearest built-in one, if it has one."""
    from rbtool.buffers.registry import NAMES  # It imports every part, and they import this.

    names = []
    for cls in type(part).__mro__:
        names.append(NAMES.get(cls) or f"{cls.__module__}.{cls.__qualname__}")
        if cls in NAMES:
            return names
    return names[:1]


def restore_rows(parts: "Parts", snapshot: "Snapshot", types: list[type]) -> Array | None:
    """Fill the storage. Returns the saved slot of each row, or None if every row is in it."""
    storage: Storage = parts["storage"]
    saved = snapshot.parts.get("storage", {}).get("state", {})
    count = len(next(iter(snapshot.columns.values()), ()))
    if not count:
        storage.empty()
        return None
    tree, columns = _as_storage_holds(storage, snapshot, saved, types)
    ring = {"max_size": None, "appended": count, "id_offset": 0} | saved
    first_slot = (ring["appended"] - count) % (ring["max_size"] or count)
    # Any other writer may want to pick, so it sees every row that it did not place itself.
    placers = ("RoundRobinWriter", snapshot.parts.get("writer", {}).get("type"))
    placed = "writer" not in parts or type_name(parts["writer"]) in placers

    origins = None
    if not (placed and count <= (storage.max_size or count)):
        snapshot.verify()
        origins = (first_slot + _write_rows(storage, parts.get("writer"), tree, columns)) % count
        storage.ring.next_episode_id = ring.get("next_episode_id", 0)
        storage.episodic &= saved.get("episodic", True)
        storage.needs_ids = saved.get("needs_ids", False)
        warn_of_dropped_rows(storage, count)
        return origins
    if not (ring["appended"] == count or storage.max_size == ring["max_size"] == count):
        unused_id = ring["id_offset"] + ring["appended"]
        ring = {name: ring[name] for name in ring if name != "write_ids"}
        ring |= {"appended": count, "id_offset": unused_id}
        origins = np.roll(np.arange(count), -first_slot) if first_slot else None
    storage.borrow(tree, columns, ring, snapshot.verify)
    storage.episodic = saved.get("episodic", True)
    storage.needs_ids = saved.get("needs_ids", False)
    return origins


def warn_of_dropped_rows(storage: "Storage", offered: int) -> None:
    if len(storage) < offered:
        warnings.warn(
            f"The storage holds {len(storage):,} of the {offered:,} rows. Raise its max_size, or "
            "leave that out, to hold them all.",
            stacklevel=2,
        )


def _as_storage_holds(
    storage: "Storage", snapshot: "Snapshot", saved: Mapping[str, Any], types: list[type]
) -> tuple[Tree, Mapping[Key, Any]]:
    """The saved rows as a column of items for a list storage, and else as a column per field."""
    columns, regular = snapshot.columns, saved.get("regular", True)
    types = types + (storage.tree.classes() if storage.tree else [])
    tree = Tree.from_json(saved["tree"], types) if saved.get("tree") else None
    if regular:
        tree = tree or Tree.of_steps({key: rows.dtype for key, rows in columns.items()})
        tree.expect_fields(columns, batch_dims=1)
        if not storage.holds_items:
            return tree, columns
    snapshot.verify()
    items = items_from_columns(tree, columns, types)
    if storage.holds_items:
        return Tree("object"), {(): object_array(items)}
    rows = encode_rows(items, batched=True, known=None)
    return rows.tree, rows.columns


def _write_rows(storage: "Storage", writer: Any, tree: Tree, columns: Mapping[Key, Any]) -> Array:
    """Pass saved rows through the writer. Returns, for each slot, the saved row now in it."""
    sources = np.zeros(len(next(iter(columns.values()))), np.int64)
    storage.empty()
    for rows, batch in _batches(tree, columns):
        if writer is None:
            slots = storage.append(storage.encode(batch, batched=True))
        else:
            slots = to_host(writer.extend(batch))
        sources[slots[slots >= 0]] = rows[slots >= 0]
    return sources[: len(storage)]


def _batches(tree: Tree, columns: Mapping[Key, Any]) -> Iterator[tuple[Array, Any]]:
    count = len(next(iter(columns.values())))
    size = rows_per_chunk(sum(rows[:1].nbytes for rows in columns.values()))
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        chunk = {key: column[rows] for key, column in columns.items()}
        # Only a TensorDict is sure to be taken for the same items again as a batch.
        whole = tree.kind == "tensordict"
        yield rows, tree.build(chunk, rows.shape) if whole else items_from_columns(tree, chunk)
