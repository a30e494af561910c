"""A snapshot: a buffer's whole state as rows, named arrays and plain values, with no code.

A state dict is a snapshot in memory, and a saved folder (see `saving`) is one on disk. This file
takes snapshots, restores them into parts of any kind and size, and converts them to and from
state dicts, in that order.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self, TypeAlias

import numpy as np
from torch import Tensor

from rbtool.buffers.rows import encode_rows, items_from_columns
from rbtool.buffers.tensors import to_host, to_tensor
from rbtool.buffers.trees import Tree, copy_objects, object_array
from rbtool.data import values
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames import ArrayFrames, FrameColumn, FrameStore, PackedFrames
from rbtool.data.steps import Array, Key, count_rows
from rbtool.errors import InputError
from rbtool.options import wrong_value
from rbtool.transforms.compose import Chains

Parts: TypeAlias = Mapping[str, Any]
"""Some or all of a buffer's parts, by role."""

_ROLES = ("storage", "writer", "sampler", "transform")
_EXTRA = "extra."
"""The prefix of the entries that a subclass of a storage adds to its state dict."""
_BUILT_IN_MODULES = tuple(
    f"{__package__}.{home}" for home in ("storages.", "writers.", "samplers.", "ensemble_parts")
)


@dataclass
class Snapshot:
    parts: dict[str, dict[str, Any]]
    """For each role, the part's "type", "options" and "state"."""
    columns: Mapping[Key, Any] = field(default_factory=dict)
    """The rows, oldest first."""
    verify: Callable[[], None] = lambda: None
    """Raises if the rows' files are damaged. It reads them all, so call it only before a copy."""

    @classmethod
    def take(cls, parts: Parts) -> Self:
        with locked(parts):
            rows = parts["storage"].copy_rows() if "storage" in parts else {}
            return cls(describe_parts(parts), rows)

    def to_state_dict(self) -> dict[str, Any]:
        """Return it as tensors and plain containers, which `torch.load` accepts by default."""
        state: dict[str, Any] = {
            role: {**part, "state": {name: _pack(value) for name, value in part["state"].items()}}
            for role, part in self.parts.items()
        }
        return state | {"rows": _pack_rows(self.columns)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        if not isinstance(state, Mapping):
            raise wrong_value("state_dict", state, "what state_dict() returned")
        if "rows" not in state or "storage" not in state:
            raise InputError(
                f"This is not an rbtool buffer's state dict: its keys are {list(state)}. "
                "Pass what state_dict() returned."
            )
        parts = {
            role: {**part, "state": {name: _unpack(value) for name, value in part["state"].items()}}
            for role in _ROLES
            if (part := state.get(role))
        }
        return cls(parts, _unpack_rows(state["rows"]))


def locked(parts: Parts) -> AbstractContextManager[Any]:
    """Return the lock of the storage, if there is one among the parts."""
    return parts["storage"].lock if "storage" in parts else nullcontext()


def describe_parts(parts: Parts) -> dict[str, dict[str, Any]]:
    """Return each part's type, options and state, with NumPy arrays in place of tensors."""
    described: dict[str, dict[str, Any]] = {}
    for role, part in parts.items():
        state = _storage_state(part) if role == "storage" else getattr(part, "state_dict", dict)()
        name, *bases = _lineage(part)
        described[role] = {
            "type": name,
            "options": {} if _is_custom(name) else getattr(part, "options", dict)(),
            "state": {k: to_host(v) if isinstance(v, Tensor) else v for k, v in state.items()},
        }
        if bases:
            described[role]["bases"] = bases
    return described


def _storage_state(storage: Any) -> dict[str, Any]:
    with storage.only_extras():
        extras = storage.state_dict()
    return storage.state() | {_EXTRA + name: value for name, value in extras.items()}


@cache
def is_built_in(cls: type) -> bool:
    """Return whether a class is one of rbtool's own parts, which a save may name and rebuild."""
    return cls.__module__.startswith(_BUILT_IN_MODULES) and not inspect.isabstract(cls)


def type_name(part: Any) -> str:
    """Return the name in a save: a built-in part's class name, and any other's dotted path."""
    return _lineage(part)[0]


def _is_custom(name: str) -> bool:
    return "." in name


def _lineage(part: Any) -> list[str]:
    """Return the names of a part's classes, up to the nearest built-in one if there is any."""
    if isinstance(part, Chains):
        return ["Transforms"]
    names: list[str] = []
    for cls in type(part).__mro__:
        if is_built_in(cls):
            return [*names, cls.__name__]
        names.append(f"{cls.__module__}.{cls.__qualname__}")
    return names[:1]


# Restoring a snapshot


def restore(parts: Parts, snapshot: Snapshot, types: Iterable[type] = ()) -> None:
    """Replace the parts' state. They need not be of the kinds or sizes that were saved."""
    with all_or_nothing(parts):
        origins = _restore_rows(parts, snapshot, list(types)) if "storage" in parts else None
        for role, part in parts.items():
            if saved := snapshot.parts.get(role):
                _restore_state(role, part, saved, origins)


@contextmanager
def all_or_nothing(parts: Parts) -> Iterator[None]:
    """Put the parts back as they were if the load within this block fails."""
    with locked(parts), ExitStack() as undo:
        listeners = []
        if (storage := parts.get("storage")) is not None:
            if storage.is_shared:
                raise InputError(
                    "A shared buffer cannot be loaded into. Load it, and then share it."
                )
            undo.callback(storage.checkpoint())
            listeners = storage.listeners()
        for part in parts.values():
            covered = any(part is one for one in (storage, *listeners))
            if not covered and hasattr(part, "load_state_dict") and hasattr(part, "state_dict"):
                undo.callback(part.load_state_dict, part.state_dict())
        yield
        undo.pop_all()


def _restore_rows(parts: Parts, snapshot: Snapshot, types: list[type]) -> Array | None:
    """Fill the storage. Return the slot that each row was saved in, or None if no row moved."""
    storage, count = parts["storage"], count_rows(dict(snapshot.columns))
    if not count:
        storage.empty()
        return None
    saved = snapshot.parts.get("storage", {}).get("state", {})
    tree, columns = _columns_for(storage, snapshot, saved, types)
    ring = {"max_size": None, "appended": count, "id_offset": 0} | saved
    first_slot = (ring["appended"] - count) % (ring["max_size"] or count)
    # Any other writer may want to pick, so it sees every row that it did not place itself.
    accepting = ("RoundRobinWriter", snapshot.parts.get("writer", {}).get("type"))
    writer_accepts = "writer" not in parts or type_name(parts["writer"]) in accepting

    origins = None
    if writer_accepts and count <= (storage.max_size or count):
        keeps_slots = ring["appended"] == count or storage.max_size == ring["max_size"] == count
        if not keeps_slots:  # The rows start again at slot 0, under write ids that are new.
            ring |= {"appended": count, "id_offset": ring["id_offset"] + ring["appended"]}
            ring.pop("write_ids", None)
            origins = np.roll(np.arange(count), -first_slot) if first_slot else None
        storage.borrow(tree, columns, ring, snapshot.verify)
        storage.episodic = saved.get("episodic", True)
    else:
        snapshot.verify()
        origins = (first_slot + _write_rows(storage, parts.get("writer"), tree, columns)) % count
        storage.ring.next_episode_id = ring.get("next_episode_id", 0)
        storage.episodic &= saved.get("episodic", True)
        warn_of_dropped_rows(storage, count)
    storage.needs_ids = saved.get("needs_ids", False)
    return origins


def _columns_for(
    storage: Any, snapshot: Snapshot, saved: Mapping[str, Any], types: list[type]
) -> tuple[Tree, Mapping[Key, Any]]:
    """Return the saved rows as the storage holds them: as whole items, or field by field."""
    columns = snapshot.columns
    types = types + (storage.tree.classes() if storage.tree else [])
    tree = Tree.from_json(saved["tree"], types) if saved.get("tree") else None
    if saved.get("regular", True):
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


def _write_rows(storage: Any, writer: Any, tree: Tree, columns: Mapping[Key, Any]) -> Array:
    """Pass saved rows through the writer, and return for each slot the saved row now in it."""
    count = count_rows(dict(columns))
    size = rows_per_chunk(sum(rows[:1].nbytes for rows in columns.values()))
    sources = np.zeros(count, np.int64)
    storage.empty()
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        chunk = {key: column[rows] for key, column in columns.items()}
        # Only a TensorDict is sure to be taken for the same items again as a batch.
        is_batch = tree.kind == "tensordict"
        batch = tree.build(chunk, rows.shape) if is_batch else items_from_columns(tree, chunk)
        if writer is None:
            slots = storage.append(storage.encode(batch, batched=True))
        else:
            slots = to_host(writer.extend(batch))
        sources[slots[slots >= 0]] = rows[slots >= 0]
    return sources[: len(storage)]


def _restore_state(role: str, part: Any, saved: Mapping[str, Any], origins: Array | None) -> None:
    """Give a part its saved state, or warn if that is the state of an unrelated class."""
    state = saved["state"]
    if role == "storage":  # It has its rows by now, so only a subclass's own entries are left.
        state = {k.removeprefix(_EXTRA): v for k, v in state.items() if k.startswith(_EXTRA)}
        if state and _understands(part, saved) and _is_custom(type_name(part)):
            with part.only_extras():
                part.load_state_dict(_in_new_slots(state, origins))
            return
    elif _understands(part, saved):
        warn_of_dropped_priorities(part, state)
        part.load_state_dict(_in_new_slots(state, origins))
        return
    if skipped := [name for name in state if name not in ("rng", "follows_torch")]:
        warnings.warn(
            f"The saved {role}'s state ({', '.join(skipped)}) was not loaded: it is that "
            f"of a {saved['type']}, not a {type_name(part)}. Use that class to keep it.",
            stacklevel=3,
        )


def _understands(part: Any, saved: Mapping[str, Any]) -> bool:
    """Return whether the part means the same by a state's names as the saved part did.

    All built-in parts agree on them, and so does a class with its subclasses.
    """
    if not hasattr(part, "load_state_dict"):
        return False
    ours, theirs = _lineage(part), [saved["type"], *saved.get("bases", ())]
    for one, other in ((ours, theirs), (theirs, ours)):
        if not _is_custom(one[0]) and not _is_custom(other[-1]):
            return True
    # A user's class may have moved to another module since.
    ours, theirs = ([name.rpartition(".")[2] for name in names] for names in (ours, theirs))
    return ours[0] in theirs or theirs[0] in ours


def _in_new_slots(state: Mapping[str, Any], origins: Array | None) -> dict[str, Any]:
    """Return a state as a part takes it: as tensors, in the order of the rows' new slots."""
    if origins is not None:
        state = {
            name: value[origins] if name.startswith("rows.") else value
            for name, value in state.items()
            if not name.startswith("slots.")
        }
    return {k: to_tensor(np.array(v)) if _is_numeric(v) else v for k, v in state.items()}


def warn_of_dropped_rows(storage: Any, offered: int) -> None:
    if len(storage) < offered:
        warnings.warn(
            f"The storage holds {len(storage):,} of the {offered:,} rows. Raise its max_size, or "
            "leave that out, to hold them all.",
            stacklevel=2,
        )


def warn_of_dropped_priorities(part: Any, state: Mapping[str, Any]) -> None:
    """Warn of priorities that a part would skip in silence, since they took training to learn."""
    if len(state.get("rows.priority", ())) and not hasattr(part, "update_priority"):
        warnings.warn(
            f"The saved priorities were not loaded, since a {type(part).__name__} has none. Use a "
            "prioritized sampler to keep them.",
            stacklevel=2,
        )


# Arrays as what a state dict may hold


def _pack_rows(columns: Mapping[Key, Any]) -> dict[Key, Any]:
    pack_once = cache(_pack_frames)  # So that `torch.save` writes shared frames only once.
    return {
        key: {"$frames": pack_once(rows.frames), "numbers": _pack(rows.numbers)}
        if isinstance(rows, FrameColumn)
        else _pack(rows)
        for key, rows in columns.items()
    }


def _unpack_rows(packed: Mapping[Key, Any]) -> dict[Key, Any]:
    columns, shared = {}, dict[int, FrameStore]()
    for key, rows in packed.items():
        if isinstance(rows, dict) and (frames := rows.get("$frames")):
            if id(frames) not in shared:
                shared[id(frames)] = _unpack_frames(frames)
            columns[key] = FrameColumn(_unpack(rows["numbers"]), shared[id(frames)])
        else:
            columns[key] = _unpack(rows)
    return columns


def _pack(value: Any) -> Any:
    if _is_numeric(value):
        return to_tensor(value)
    if isinstance(value, np.ndarray):
        cells = [_pack_cell(cell) for cell in value.ravel().tolist()]
        return {"$cells": cells, "shape": value.shape, "dtype": value.dtype.name}
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, Tensor):
        return to_host(value).copy()
    if isinstance(value, dict) and "$cells" in value:
        cells = copy_objects(object_array(map(_unpack_cell, value["$cells"])))
        return cells.astype(value["dtype"]).reshape(value["shape"])
    return value


def _pack_cell(cell: Any) -> Any:
    """Return a cell as JSON, since `torch.load` refuses arrays, or else wrapped in a tuple."""
    try:
        return values.to_json(cell)
    except values.NotPlainError:
        return (cell,)


def _unpack_cell(packed: Any) -> Any:
    return packed[0] if isinstance(packed, tuple) else values.from_json(packed)


def _pack_frames(frames: Any) -> dict[str, Any]:
    if isinstance(frames, ArrayFrames):
        return {"array": _pack(frames.array)}
    form = {"dtype": values.dtype_name(frames.dtype), "shape": frames.shape}
    return {**form, "zstd": _pack(frames.content), "ends": _pack(frames.ends)}


def _unpack_frames(packed: Mapping[str, Any]) -> FrameStore:
    if "array" in packed:
        return ArrayFrames(_unpack(packed["array"]))
    dtype, shape = values.named_dtype(packed["dtype"]), tuple(packed["shape"])
    return PackedFrames(dtype, shape, _unpack(packed["zstd"]), _unpack(packed["ends"]))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in "biufc" or value.dtype == values.BFLOAT16
    )
