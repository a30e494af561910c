"""A buffer's whole state as rows, named arrays and plain values, and the way back.

State dicts and saved folders are two spellings of a snapshot.
"""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from torch import Tensor

from rbtool.buffers.leaves import to_host, to_tensor
from rbtool.buffers.rows import copy_objects
from rbtool.buffers.trees import Tree
from rbtool.data import values
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key, concatenate
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage

Parts: TypeAlias = Mapping[str, Any]
"""Some or all of a buffer's parts, by role: "storage", "writer" and "sampler"."""


@dataclass
class Snapshot:
    parts: dict[str, dict[str, Any]]
    """For each role, the part's "type", "options" and "state"."""
    columns: Mapping[Key, Any] = field(default_factory=dict)
    """The rows, oldest first."""

    @classmethod
    def take(cls, parts: Parts) -> Self:
        with locked(parts):
            chunks = list(parts["storage"].chunks()) if "storage" in parts else []
            return cls(describe_parts(parts), concatenate(chunks) if chunks else {})

    def to_state_dict(self) -> dict[str, Any]:
        """Only tensors and plain containers, which `torch.load` accepts by default."""
        state: dict[str, Any] = {
            role: {**part, "state": {name: _pack(value) for name, value in part["state"].items()}}
            for role, part in self.parts.items()
        }
        return state | {"rows": {key: _pack(rows) for key, rows in self.columns.items()}}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        if "rows" not in state or "storage" not in state:
            raise InputError(
                f"This is not an rbtool buffer's state dict: its keys are {list(state)}. "
                "Pass what state_dict() returned."
            )
        parts = {
            role: {**part, "state": {name: _unpack(value) for name, value in part["state"].items()}}
            for role in ("storage", "writer", "sampler")
            if (part := state.get(role))
        }
        return cls(parts, {key: _unpack(rows) for key, rows in state["rows"].items()})


def locked(parts: Parts) -> AbstractContextManager[Any]:
    return parts["storage"].lock if "storage" in parts else nullcontext()


def type_name(part: Any) -> str:
    """A built-in part's class name, and any other's full name."""
    cls = type(part)
    built_in = cls.__module__.startswith("rbtool.")
    return cls.__name__ if built_in else f"{cls.__module__}.{cls.__qualname__}"


def describe_parts(parts: Parts) -> dict[str, dict[str, Any]]:
    described = {}
    for role, part in parts.items():
        state = part.state() if role == "storage" else getattr(part, "state_dict", dict)()
        name = type_name(part)
        described[role] = {
            "type": name,
            "options": {} if "." in name else part.options(),
            "state": {k: to_host(v) if isinstance(v, Tensor) else v for k, v in state.items()},
        }
    return described


def restore(parts: Parts, snapshot: Snapshot, types: Iterable[type] = ()) -> None:
    """Replace the parts' state. They need not be of the kinds or sizes that were saved."""
    with locked(parts):
        origins = _restore_rows(parts, snapshot, list(types)) if "storage" in parts else None
        for role, part in parts.items():
            saved = snapshot.parts.get(role)
            if role == "storage" or not saved or not hasattr(part, "load_state_dict"):
                continue
            # Built-in parts agree on what each name means; a user's own may not.
            if saved["type"] == type_name(part) or "." not in saved["type"] + type_name(part):
                part.load_state_dict(_part_state(saved["state"], origins))


def _restore_rows(parts: Parts, snapshot: Snapshot, types: list[type]) -> Array | None:
    """Fill the storage. Returns the saved slot of each row, or None if every row is in it."""
    storage: Storage = parts["storage"]
    columns, saved = snapshot.columns, snapshot.parts.get("storage", {}).get("state", {})
    count = len(next(iter(columns.values()), ()))
    types += storage.tree.classes() if storage.tree else []
    if not count:
        storage.empty()
        return None
    if saved.get("tree"):
        tree = Tree.from_json(saved["tree"], types)
    else:
        tree = Tree.of_steps({key: rows.dtype for key, rows in columns.items()})

    ring = {"max_size": None, "appended": count, "id_offset": 0} | saved
    first_slot = (ring["appended"] - count) % (ring["max_size"] or count)
    writer = parts.get("writer")
    # Other writers may want to pick, so they see every row that they did not place themselves.
    placed = writer is None or type_name(writer) in (
        "RoundRobinWriter",
        snapshot.parts.get("writer", {}).get("type"),
    )
    fits = count <= (storage.max_size or count)
    origins = None
    if not (placed and fits):
        origins = (first_slot + _write_rows(storage, writer, tree, columns)) % count
    elif ring["appended"] == count or storage.max_size == ring["max_size"] == count:
        storage.borrow(tree, columns, ring)
    else:
        unused_id = ring["id_offset"] + ring["appended"]
        storage.borrow(tree, columns, {"appended": count, "id_offset": unused_id})
        origins = np.roll(np.arange(count), -first_slot) if first_slot else None
    storage.episodic &= saved.get("episodic", True)
    if len(storage) < count:
        warnings.warn(
            f"The storage holds {len(storage):,} of the {count:,} saved rows, since its max_size "
            f"is {storage.max_size:,}."
            if storage.max_size
            else "The writer left out some rows.",
            stacklevel=4,
        )
    return origins


def _write_rows(storage: "Storage", writer: Any, tree: Tree, columns: Mapping[Key, Any]) -> Array:
    """Pass saved rows through the writer. Returns, for each slot, the saved row now in it."""
    count = len(next(iter(columns.values())))
    size = rows_per_chunk(sum(rows[:1].nbytes for rows in columns.values()))
    sources = np.zeros(count, np.int64)
    storage.empty()
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        batch = storage.as_batch(tree, {key: column[rows] for key, column in columns.items()})
        if writer is None:
            slots = storage.append(storage.encode(batch, batched=True))
        else:
            slots = to_host(writer.extend(batch))
        sources[slots[slots >= 0]] = rows[slots >= 0]
    return sources[: len(storage)]


def _part_state(state: Mapping[str, Any], origins: Array | None) -> dict[str, Any]:
    if origins is not None:
        state = {
            name: value[origins] if name.startswith("rows.") else value
            for name, value in state.items()
            if not name.startswith("slots.")
        }
    return {k: to_tensor(np.array(v)) if _is_numeric(v) else v for k, v in state.items()}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in "biufc" or value.dtype == values.BFLOAT16
    )


def _pack(value: Any) -> Any:
    if _is_numeric(value):
        return to_tensor(value)
    if isinstance(value, np.ndarray):
        return {"$cells": value.ravel().tolist(), "shape": value.shape, "dtype": value.dtype.name}
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, Tensor):
        return to_host(value).copy()
    if isinstance(value, dict) and "$cells" in value:
        cells = copy_objects(np.fromiter(value["$cells"], object))
        return cells.astype(value["dtype"]).reshape(value["shape"])
    return value
