"""Snapshots to and from saved folders."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.buffers.saved_patterns import (
    expect_notes,
    expect_options,
    expect_part_options,
    expect_rows_state,
    require_known_options,
)
from rbtool.buffers.snapshots import Parts, Snapshot, describe_parts, locked, restore
from rbtool.data import values
from rbtool.data.damage import MalformedError, before_saving, blaming, decoding
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, dotted
from rbtool.errors import InputError


@dataclass(frozen=True)
class SaveMark:
    """How far a storage had come at a commit, so that the next can add just the new rows."""

    commit: str
    revision: int
    appended: int


def dump_parts(
    parts: Parts,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    metadata: Metadata | None = None,
    notes: Mapping[str, Any] | None = None,
    **commit_options: Any,
) -> None:
    with FolderWriter(Path(path).expanduser()) as folder:
        notes = {**(notes or {}), **prepare_dump(parts, folder, metadata, overwrite)}
        commit_parts(parts, folder, metadata=metadata, notes=notes, **commit_options)


def prepare_dump(
    parts: Parts, folder: FolderWriter, metadata: Metadata | None, overwrite: bool
) -> dict[str, Any]:
    """Refuse a save that would lose something unasked. Returns the notes that it must keep."""
    require_replaceable(parts, folder)
    last = folder.last_commit()
    if last is None or not last.metadata.provenance:
        return {}
    # Release 0.1.0 did not record this, but only its `dumps` wrote "code".
    if not last.buffer.get("from_command", "code" not in last.buffer):
        return {}
    # A buffer takes over the record of how its rows were made from the save that it loads.
    theirs, ours = (one.to_json()["provenance"] for one in (last.metadata, metadata or Metadata()))
    if ours[: len(theirs)] == theirs:
        return {"from_command": True}
    if not overwrite:
        raise InputError(
            f"{folder.folder} holds data that an rbtool command saved, and this buffer was not "
            "loaded from that data. Use another folder, or pass overwrite=True to replace it."
        )
    folder.replaces_dataset = True
    return {}


def require_replaceable(parts: Parts, folder: FolderWriter) -> None:
    last = folder.last_commit()
    saved = [*last.buffer.get("parts", ()), *["storage"] * bool(last.columns)] if last else []
    if lost := [role for role in saved if role not in (*parts, "transform")]:
        held = "an ensemble" if lost[0] == "ensemble" else f"a {lost[0]}"
        raise InputError(
            f"{folder.folder} also holds {held}, which this save would delete. "
            "Save the whole buffer there, or use another folder."
        )


def commit_parts(
    parts: Parts,
    folder: FolderWriter,
    *,
    metadata: Metadata | None = None,
    buffer_options: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    stream_onto: Manifest | None = None,
    streaming: bool = False,
) -> Manifest:
    """Make the folder hold exactly these parts.

    Args:
        notes: Further JSON for the manifest's "buffer".
        streaming: Keep the rows of the commit `stream_onto` too, ahead of the storage's. The parts'
            state is then left out, since it covers only the rows at hand.
    """
    with locked(parts):
        described = describe_parts(parts)
        for part in described.values() if streaming else ():
            part["state"] = {k: v for k, v in part["state"].items() if k in ("tree", "regular")}
        storage = parts.get("storage")
        with before_saving("The buffer"):
            expect_rows_state(described, 0 if storage is None else len(storage))
        buffer, arrays = encode_parts(described, buffer_options)
        state: dict[str, Any] = {
            "metadata": metadata or Metadata(),
            "buffer": buffer | dict(notes or {}),
            "arrays": arrays,
        }
        if storage is None:
            return folder.commit([], **state)
        onto, new_rows = (stream_onto, len(storage)) if streaming else _rows_since(storage, folder)
        manifest = folder.commit(
            storage.chunks(len(storage) - new_rows),
            onto=onto,
            keep_last=None if streaming else len(storage),
            episodic=storage.episodic and (onto is None or onto.episodic),
            next_episode_id=storage.ring.next_episode_id,
            allow_pickle=allow_pickle,
            framing=storage.framing,
            **state,
        )
        if not streaming:
            _mark_saved(storage, manifest)
        return manifest


def open_saved(path: str | os.PathLike[str], allow_pickle: bool) -> SavedBuffer:
    saved = SavedBuffer(Path(path).expanduser(), allow_pickle=allow_pickle)
    pickled = next((column.key for column in saved.manifest.columns if column.pickled), None)
    if pickled is not None and not allow_pickle:
        raise InputError(
            f"'{dotted(pickled) or 'item'}' in {saved.path} holds pickled objects, and loading "
            "those can run any code. If you trust it, load it from Python with allow_pickle=True."
        )
    return saved


def saved_parts(saved: SavedBuffer) -> dict[str, dict[str, Any]]:
    """Each part's type, options and state, with its arrays mapped."""
    parts: dict[str, dict[str, Any]] = saved_notes(saved).get("parts", {})
    with blaming(saved.path):
        for name, array in saved.arrays.items():
            role, _, entry = name.partition(".")
            if role not in parts:
                raise MalformedError(f"the array {name!r} belongs to no part")
            parts[role]["state"][entry] = array
        expect_rows_state(parts, len(saved))
    return parts


def saved_options(saved: SavedBuffer) -> dict[str, Any]:
    """The arguments that a save may give its buffer's constructor."""
    options: dict[str, Any] = saved_notes(saved).get("options", {})
    require_known_options(options, saved.path)
    with blaming(saved.path):
        expect_options(options)
    return options


def saved_notes(saved: SavedBuffer) -> dict[str, Any]:
    """A checked copy of all that the manifest says about the buffer."""
    with blaming(saved.path):
        with decoding("the buffer's state"):
            notes: dict[str, Any] = values.from_json(saved.manifest.buffer)
        expect_notes(notes)
    return notes


def require_role(saved: SavedBuffer, role: str) -> None:
    roles = saved.manifest.buffer.get("parts", {})
    if role not in roles and not (role == "storage" and saved.columns):
        advice = (
            "Open it with ReplayBufferEnsemble.load" if "ensemble" in roles else "Check the path"
        )
        raise InputError(f"{saved.path} holds no {role}. {advice}.")


def restore_saved(parts: Parts, saved: SavedBuffer, types: Iterable[type] = ()) -> None:
    require_role(saved, next(iter(parts)))
    snapshot = Snapshot(saved_parts(saved), saved.columns, saved.verify)
    saved.verify(rows=False)
    with locked(parts), blaming(saved.path):
        restore(parts, snapshot, types)
        if (storage := parts.get("storage")) is not None:
            ring = storage.ring
            ring.next_episode_id = max(ring.next_episode_id, saved.manifest.next_episode_id)
            if storage.columns.borrowed:
                _mark_saved(storage, saved.manifest)


def load_parts(
    parts: Parts, path: str | os.PathLike[str], *, types: Iterable[type], allow_pickle: bool
) -> None:
    restore_saved(parts, open_saved(path, allow_pickle), types)


def _mark_saved(storage: Any, manifest: Manifest) -> None:
    if storage.sees_all_changes:
        storage.save_mark = SaveMark(manifest.commit, storage.ring.revision, storage.ring.appended)


def _rows_since(storage: Any, folder: FolderWriter) -> tuple[Manifest | None, int]:
    """The commit that can be added to, if any, and how many rows must be written."""
    mark, ring, last = storage.save_mark, storage.ring, folder.last_commit()
    if mark and last and (mark.commit, mark.revision) == (last.commit, ring.revision):
        new_rows = ring.appended - mark.appended
        dead_rows = last.live.stop + new_rows - len(storage)
        is_worthwhile = max(new_rows, dead_rows) <= len(storage)
        if is_worthwhile and last.is_framed_as(storage.framing) and folder.can_add_to(last):
            return last, new_rows
    return None, len(storage)


def encode_parts(
    parts: dict[str, dict[str, Any]], buffer_options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Split the parts' state into what goes in the manifest and what goes in files."""
    arrays = {}
    for role, part in parts.items():
        part["options"] = _plain(part["options"])
        for name, value in list(part["state"].items()):
            if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OU":
                arrays[f"{role}.{name}"] = part["state"].pop(name)
    options = _plain(buffer_options or {})
    notes = {"options": options, "parts": parts}
    with before_saving("The buffer"):
        expect_notes(notes)
        expect_options(options)
        for role, part in parts.items():
            expect_part_options(role, part["options"])
    try:
        return values.to_json(notes), arrays
    except values.NotPlainError as error:
        raise InputError(
            f"A part's state_dict holds {error}. Keep it to tensors, arrays and plain values."
        ) from error


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}
